#include "program.h"

#include "tia.h"

enum { ODD = PLACE_COUNT }; /* The place of an instruction that is left to cpu_step. */

/* Bytes of the ROM that are always mapped together, and can be fetched without any effect. */
typedef struct segment {
    const cartridge *cart;
    const uint8_t *rom;
    instruction *instructions;
    int start, end;
} segment;

static opcode opcode_at(const segment *s, int at) { return opcodes[s->rom[at]]; }

static bool fits(const segment *s, int at) {
    return at >= s->start && at < s->end && at + opcode_length(opcode_at(s, at)) < s->end;
}

static int branch_target(const segment *s, int at) { return at + 2 + (int8_t)s->rom[at + 1]; }

static uint32_t time_of(opcode code) { return (uint32_t)opcode_cycles(code) * CYCLE + 1; }

static uint32_t time_of_branch(const segment *s, int at) {
    bool crosses = (at + 2) >> 8 != branch_target(s, at) >> 8;
    return time_of(opcode_at(s, at)) + (crosses ? 2 : 1) * CYCLE;
}

static bool branches_to(const segment *s, int at, int target) {
    return fits(s, at) && opcode_at(s, at).mode == REL && branch_target(s, at) == target;
}

/* Whether a loop goes round on reading `value`, whatever the registers held. */
static bool goes_round(operation load, opcode test, uint8_t against, operation branch,
                       uint32_t value) {
    bool always = true;
    for (uint32_t before = 0; before <= 0xff; before += 0xff) {
        registers r = {before, before, before, 0, before & 1};
        control c = {.overflow = (uint8_t)before};
        alu_read(&r, &c, load, value);
        alu_read(&r, &c, test.operation, against);
        always &= alu_branches(&r, &c, branch);
    }
    return always;
}

/* Looks for: read the timer, perhaps test the value, branch back. */
static bool find_timer_loop(const segment *s, int at, instruction *out) {
    const operation load = opcode_at(s, at).operation;
    int branch = at + 3;
    opcode test = opcode_at(s, branch);
    out->detail = time_of(opcode_at(s, at));
    if (fits(s, branch) && test.mode == IMM &&
        ((load == LDA && (test.operation == CMP || test.operation == AND)) ||
         (load == LDX && test.operation == CPX) || (load == LDY && test.operation == CPY))) {
        out->detail += time_of(test);
        branch += 2;
    }
    if (!branches_to(s, branch, at))
        return false;
    const operation condition = opcode_at(s, branch).operation;
    if (load > LDY && !(load == BIT && condition <= BMI))
        return false;
    out->detail += time_of_branch(s, branch);
    const bool reads_flag = out->operand & 1; /* Which is 0 for as long as the timer runs. */
    int longest = 0;
    for (int value = 0, run = 0; value <= 0xff; value++) {
        bool round =
            goes_round(load, test, s->rom[at + 4], condition, reads_flag ? 0 : (uint32_t)value);
        run = round ? run + 1 : 0;
        if (run > longest) {
            longest = run;
            out->lowest = (uint8_t)(value + 1 - run);
            out->highest = (uint8_t)value;
        }
    }
    return longest > 0;
}

/* Looks for one instruction and a branch back to it. */
static bool find_short_loop(const segment *s, int at, operation condition, instruction *out) {
    int branch = at + opcode_length(opcode_at(s, at));
    if (!branches_to(s, branch, at) || opcode_at(s, branch).operation != condition)
        return false;
    out->detail = time_of(opcode_at(s, at)) + time_of_branch(s, branch);
    out->lowest = condition == BNE;
    return true;
}

static int place_in_zero_page(operation op, instruction *out) {
    if (out->operand >= 0x80)
        return RAM;
    if (op < STA)
        return op == NOP || out->operand % 16 >= FIRST_INPUT ? INPUT : ODD;
    out->operand %= TIA_ADDRESSES;
    tia_write_rule rule = tia_write_rules[out->operand];
    out->bits = rule.bits;
    out->detail = make_event(0, out->operand, 0);
    return rule.kind == WRITE_TIMING ? ODD : LEVEL + rule.kind;
}

static int place_of_absolute(const segment *s, int at, instruction *out) {
    const opcode code = opcode_at(s, at);
    const int address = out->operand, index = code.mode - ABS;
    if (address & 0x1000)
        return (address % BANK < (int)s->cart->plain_start ? EXTRA : ROM) + index;
    if ((address & 0x280) == 0x280) {
        bool loops = address & 4 && find_timer_loop(s, at, out);
        return index ? ODD : loops ? TIMER_LOOP : RIOT;
    }
    if (code.mode == ABY && address < TIA_ADDRESSES &&
        (code.operation == LDA || code.operation == STA))
        return TIA_ABY;
    return code.mode == ABS && code.operation >= STA && !(address & 0x80) ? TIA_ABS
                                                                          : RAM_ABS + index;
}

static int decode(const segment *s, int at, instruction *out) {
    if (!fits(s, at))
        return ODD;
    const opcode code = opcode_at(s, at);
    const operation op = code.operation;
    out->operand = (uint16_t)(s->rom[at + 1] | (code.mode >= ABS ? s->rom[at + 2] << 8 : 0));
    switch (code.mode) {
    case IMP:
        if ((op == DEX || op == DEY) &&
            (find_short_loop(s, at, BNE, out) || find_short_loop(s, at, BPL, out)))
            return COUNT_LOOP;
        return op >= PHA ? STACK : NONE;
    case IMM:
        return op == SBC && out->operand && find_short_loop(s, at, BCS, out) ? DIVIDE_LOOP : VALUE;
    case REL:
        out->distance = (int16_t)((branch_target(s, at) - at) * (int)sizeof *out);
        out->detail = time_of_branch(s, at);
        return branch_target(s, at) >= s->start && branch_target(s, at) < s->end ? BRANCH : ODD;
    case ZP:
        return place_in_zero_page(op, out);
    case ZPX:
        return out->operand < TIA_ADDRESSES ? TIA_X : RAM_X;
    case ZPY:
        return RAM_Y;
    case IZX:
        return POINTER_X;
    case IZY:
        return out->operand >= 0x80 && out->operand < 0xff ? POINTER : ODD;
    case IND:
        return out->operand >= 0x80 && out->operand < 0xff ? VECTOR : ODD;
    default:
        return op == JMP || op == JSR ? JUMP : place_of_absolute(s, at, out);
    }
}

/* The handlers that begin with each form, as linked lists. A link is a position plus 1. */
typedef struct handler_index {
    const handler *all;
    int count;
    uint16_t first[OPERATIONS][ODD + 1], next[MAX_HANDLERS];
} handler_index;

/* How many instructions from `at` on the handler would run; 0 if it does not fit them. */
static int covered(const handler *h, const segment *s, const uint8_t *places, int at) {
    for (int i = 0; i < h->count; i++) {
        if (places[at] != h->forms[i].place || opcode_at(s, at).operation != h->forms[i].operation)
            return 0;
        at += opcode_length(opcode_at(s, at));
    }
    return h->count;
}

/* Returns the segment's longest run of instructions without a jump. */
static int decode_segment(const segment *s, int size, const handler_index *index) {
    uint8_t places[BANK];
    uint16_t runs[BANK];
    int longest = 0;
    for (int at = size - 1; at >= 0; at--) {
        places[at] = (uint8_t)decode(s, at, &s->instructions[at]);
        opcode code = opcode_at(s, at);
        const handler *best = &index->all[index->count];
        for (int i = index->first[code.operation][places[at]]; i; i = index->next[i - 1])
            if (covered(&index->all[i - 1], s, places, at) > best->count)
                best = &index->all[i - 1];
        s->instructions[at].handler = best->code;
        bool jumps = code.operation >= JMP;
        runs[at] = !best->count ? 0 : jumps ? 1 : 1 + runs[at + opcode_length(code)];
        longest = runs[at] > longest ? runs[at] : longest;
    }
    return longest;
}

void program_decode(program *p) {
    const cartridge *cart = &p->cart;
    handler_index index = {.all = cpu_handlers()};
    for (const handler *h = index.all; h->count; h++) {
        uint16_t *first = &index.first[h->forms[0].operation][h->forms[0].place];
        index.next[index.count] = *first;
        *first = (uint16_t)++index.count;
    }
    const int size = cart->type == CART_E0 ? SLICE : BANK;
    for (int first = 0; first < (int)cart->program_size; first += size) {
        /* Of an E0's slices, only the last is ever mapped over the hotspots. */
        bool has_top = size == BANK || first + size == (int)cart->program_size;
        segment s = {cart, cart->rom + first, p->instructions + first, (int)cart->plain_start,
                     has_top ? (int)cart->plain_end - (BANK - size) : size};
        int run = decode_segment(&s, size, &index);
        p->longest_run = run > p->longest_run ? run : p->longest_run;
    }
}
