/* The 6507, one instruction at a time and with every access on the bus. As in ALE, an instruction
 * is charged its cycles first, and then makes all its accesses at once. */
#include "tia.h"

enum { CARTRIDGE_SELECT = 0x1000, RIOT_SELECT = 0x80, REGISTER_SELECT = 0x200, STACK_PAGE = 0x100 };

static inline uint8_t read_bus(board *b, uint32_t address) {
    machine *m = &b->m;
    b->after_read = true;
    if (address & CARTRIDGE_SELECT) {
        const cartridge *cart = b->cart;
        if (address % BANK >= cart->plain_start && address % BANK < cart->plain_end)
            return m->bus = cart->rom[cartridge_offset(cart, &m->cart, address)];
        return m->bus = cartridge_read(cart, &m->cart, address, (uint32_t)m->cycle);
    }
    if (!(address & RIOT_SELECT))
        return m->bus = tia_read(b, address);
    if (address & REGISTER_SELECT)
        return m->bus = riot_read(&m->riot, address, (uint32_t)m->cycle);
    return m->bus = m->ram[address % 128];
}

static void write_bus(board *b, uint32_t address, uint32_t value) {
    machine *m = &b->m;
    m->bus = (uint8_t)value;
    if (address & CARTRIDGE_SELECT)
        cartridge_write(b->cart, &m->cart, address, m->bus);
    else if (!(address & RIOT_SELECT))
        tia_write(b, address, m->bus);
    else if (address & REGISTER_SELECT)
        riot_write(&m->riot, address, m->bus, (uint32_t)m->cycle);
    else
        m->ram[address % 128] = m->bus;
    b->after_read = false;
}

static inline uint32_t fetch(board *b) { return read_bus(b, b->m.cpu.pc++); }

static uint32_t fetch_word(board *b) {
    uint32_t low = fetch(b);
    return low | fetch(b) << 8;
}

static uint32_t read_word(board *b, uint32_t low_address, uint32_t high_address) {
    uint32_t low = read_bus(b, low_address);
    return low | (uint32_t)read_bus(b, high_address) << 8;
}

static void push(board *b, uint32_t value) { write_bus(b, STACK_PAGE + b->m.cpu.stack--, value); }
static uint32_t pull(board *b) { return read_bus(b, STACK_PAGE + ++b->m.cpu.stack); }
static void touch_stack(board *b) { read_bus(b, STACK_PAGE + b->m.cpu.stack); }

static uint32_t pull_word(board *b) {
    uint32_t low = pull(b);
    return low | pull(b) << 8;
}

static uint32_t indexed(board *b, operation op, uint32_t base, uint32_t index) {
    if (op < STA)
        b->m.cycle += ((base & 0xff) + index) >> 8;
    return (base + index) & 0xffff;
}

static uint32_t locate(board *b, opcode code) {
    const registers *r = &b->m.r;
    uint32_t pointer;
    switch (code.mode) {
    case ZP:
        return fetch(b);
    case ZPX:
    case ZPY:
        return (fetch(b) + (code.mode == ZPX ? r->x : r->y)) & 0xff;
    case IZX:
        pointer = (fetch(b) + r->x) & 0xff;
        return read_word(b, pointer, pointer + 1);
    case IZY:
        pointer = fetch(b);
        return indexed(b, code.operation, read_word(b, pointer, pointer + 1), r->y);
    case ABS:
        return fetch_word(b);
    case ABX:
    case ABY:
        return indexed(b, code.operation, fetch_word(b), code.mode == ABX ? r->x : r->y);
    case IND:
        pointer = fetch_word(b);
        return read_word(b, pointer, (pointer & 0xff00) | ((pointer + 1) & 0xff));
    default:
        return b->m.cpu.pc++;
    }
}

static uint32_t to_bcd(int32_t number) { return (uint32_t)(number % 100 / 10 * 16 + number % 10); }

/* ADC or SBC in decimal mode, by way of whole numbers, as ALE does it. */
static void decimal_arithmetic(registers *r, control *c, operation op, uint32_t value) {
    uint32_t old = r->a, borrow = !r->carry;
    if (op == ADC) {
        int32_t sum = from_bcd(old) + from_bcd(value) + (int32_t)r->carry;
        r->carry = sum > 99;
        r->a = to_bcd(sum % 256);
    } else {
        int32_t rest = from_bcd(old) - from_bcd(value) - (int32_t)borrow;
        rest += rest < 0 ? 100 : 0;
        r->carry = old >= value + borrow;
        r->a = rest < 0 ? (uint8_t)from_bcd((uint32_t)(256 + rest)) : to_bcd(rest);
    }
    r->nz = r->a;
    c->overflow = (uint8_t)((old ^ r->a) & (r->a ^ value));
}

static void and_rotate(registers *r, control *c, uint32_t value) {
    value &= r->a;
    r->a = alu_modify(r, ROR, value);
    c->overflow = (uint8_t)((value ^ r->a) << 1);
    r->carry = value >> 7;
    if (!c->decimal)
        return;
    if (value % 16 + (value & 1) > 5)
        r->a = (r->a & 0xf0) | ((r->a + 6) & 15);
    r->carry = (value & 0xf0) + (value & 0x10) > 0x50;
    r->a = (r->a + 0x60 * r->carry) & 0xff;
}

static void use_value(registers *r, control *c, operation op, uint32_t value) {
    switch (op) {
    case ANC:
        alu_read(r, c, AND, value);
        r->carry = r->a >> 7;
        break;
    case ALR:
        r->a = alu_modify(r, LSR, r->a & value);
        break;
    case ARR:
        and_rotate(r, c, value);
        break;
    case ANE:
        alu_read(r, c, LDA, (r->a | 0xee) & r->x & value);
        break;
    case LXA:
        alu_read(r, c, LAX, (r->a | 0xee) & value);
        break;
    case SBX:
        alu_compare(r, r->a & r->x, value);
        r->x = r->nz;
        break;
    case LAS:
        c->stack &= (uint8_t)value;
        alu_read(r, c, LAX, c->stack);
        break;
    default:
        if (c->decimal && (op == ADC || op == SBC))
            decimal_arithmetic(r, c, op, value);
        else
            alu_read(r, c, op, value);
    }
}

static void store(board *b, operation op, uint32_t address) {
    const registers *r = &b->m.r;
    uint32_t value = alu_stored(r, op == SHX ? STX : op == SHY ? STY : op);
    if (op == TAS)
        b->m.cpu.stack = (uint8_t)value;
    write_bus(b, address, op >= SHA ? value & ((address >> 8) + 1) : value);
}

/* The undocumented ones go on to use the result as a second instruction would. */
static void modify(board *b, operation op, uint32_t address) {
    static const uint8_t halves[][2] = {{ASL, ORA}, {ROL, AND}, {LSR, EOR},
                                        {ROR, ADC}, {DEC, CMP}, {INC, SBC}};
    uint32_t value = alu_modify(&b->m.r, op < SLO ? op : halves[op - SLO][0], read_bus(b, address));
    write_bus(b, address, value);
    if (op >= SLO)
        use_value(&b->m.r, &b->m.cpu, halves[op - SLO][1], value);
}

static void branch(board *b, operation op) {
    control *c = &b->m.cpu;
    int8_t distance = (int8_t)fetch(b);
    uint16_t target = (uint16_t)(c->pc + distance);
    if (alu_branches(&b->m.r, c, op)) {
        b->m.cycle += (target ^ c->pc) & 0xff00 ? 2 : 1;
        c->pc = target;
    }
}

static void push_pc(board *b) {
    push(b, b->m.cpu.pc >> 8);
    push(b, b->m.cpu.pc & 0xffu);
}

static void use_stack(board *b, operation op) {
    registers *r = &b->m.r;
    control *c = &b->m.cpu;
    uint32_t low;
    switch (op) {
    case PHA:
    case PHP:
        push(b, op == PHA ? r->a : alu_status(r, c));
        break;
    case PLA:
        touch_stack(b);
        alu_read(r, c, LDA, pull(b));
        break;
    case PLP:
    case RTI:
        touch_stack(b);
        alu_set_status(r, c, pull(b));
        if (op == RTI)
            c->pc = (uint16_t)pull_word(b);
        break;
    case JSR:
        low = fetch(b);
        touch_stack(b);
        push_pc(b);
        c->pc = (uint16_t)(low | fetch(b) << 8);
        break;
    case RTS:
        touch_stack(b);
        c->pc = (uint16_t)pull_word(b);
        fetch(b);
        break;
    default: /* BRK */
        fetch(b);
        push_pc(b);
        push(b, alu_status(r, c));
        c->interrupt = 1;
        c->pc = (uint16_t)read_word(b, 0xfffe, 0xffff);
    }
}

void cpu_step(board *b) {
    machine *m = &b->m;
    const opcode code = opcodes[fetch(b)];
    const operation op = code.operation;
    b->instructions++;
    m->cycle += opcode_cycles(code);
    if (op == JAM)
        m->cpu.jammed = 1;
    else if (op == JMP)
        m->cpu.pc = (uint16_t)locate(b, code);
    else if (op >= PHA)
        use_stack(b, op);
    else if (code.mode == REL)
        branch(b, op);
    else if (code.mode == IMP)
        alu_implied(&m->r, &m->cpu, op);
    else if (op < STA)
        use_value(&m->r, &m->cpu, op, read_bus(b, locate(b, code)));
    else if (op < ASL)
        store(b, op, locate(b, code));
    else
        modify(b, op, locate(b, code));
}
