/* The fast interpreter: each decoded instruction holds the address of its handler, and each
 * handler ends by jumping to the next one. */
#include "handlers.h"
#include "places.h"

enum { CARTRIDGE = 0x1000, ADDRESS_BITS = 0x1fff, FE_ADDRESS_BITS = 0x3fff };

/* Finds what is mapped now. Only cpu_step switches banks. */
static void map_rom(board *b) {
    const cartridge *cart = b->cart;
    const uint32_t pc = b->m.cpu.pc, size = cart->type == CART_E0 ? SLICE : BANK;
    const uint32_t bits = cart->type == CART_FE ? FE_ADDRESS_BITS : ADDRESS_BITS;
    const uint32_t first = cartridge_offset(cart, &b->m.cart, pc & -size);
    b->code = (stretch){bits, pc & bits & -size, size};
    b->first_instruction = b->program->instructions + first;
    b->first_pc = pc & -size;
    b->data = (stretch){bits, (pc & bits & -(uint32_t)BANK) + cart->plain_start,
                        cart->plain_end - cart->plain_start};
    b->first_byte = cart->type == CART_E0 ? b->window : cart->rom + first + cart->plain_start;
    for (size_t quarter = 0; cart->type == CART_E0 && quarter < 4; quarter++)
        if (b->window_slices[quarter] != b->m.cart.slices[quarter]) {
            size_t slice = b->window_slices[quarter] = b->m.cart.slices[quarter];
            memcpy(b->window + quarter * SLICE, cart->rom + slice * SLICE, SLICE);
        }
}

/* The empty assembly keeps GCC from spilling what every handler needs. */
#define NEXT                                                                                       \
    __asm__("" : "+r"(c.at), "+r"(c.time), "+r"(c.r.a), "+r"(c.r.nz));                             \
    goto *c.at->handler
#define RUN(op, place)                                                                             \
    switch (is_decimal(&c, op) ? DECLINED : run_##place(&c, op)) {                                 \
    case DECLINED:                                                                                 \
        goto leave;                                                                                \
    case JUMPED:                                                                                   \
        if (RARELY(c.time & NEAR_LIMIT))                                                           \
            goto leave;                                                                            \
        NEXT;                                                                                      \
    case DONE:;                                                                                    \
    }

// clang-format off
#define CODE1(o, p) o##p: RUN(o, p) NEXT;
#define CODE2(o, p, o2, p2) o##p##o2##p2: RUN(o, p) RUN(o2, p2) NEXT;
#define CODE3(o, p, o2, p2, o3, p3) o##p##o2##p2##o3##p3: RUN(o, p) RUN(o2, p2) RUN(o3, p3) NEXT;
#define CODE4(o, p, o2, p2, o3, p3, o4, p4)                                                        \
    o##p##o2##p2##o3##p3##o4##p4: RUN(o, p) RUN(o2, p2) RUN(o3, p3) RUN(o4, p4) NEXT;
#define ENTRY1(o, p) {&&o##p, 1, {{o, p}}},
#define ENTRY2(o, p, o2, p2) {&&o##p##o2##p2, 2, {{o, p}, {o2, p2}}},
#define ENTRY3(o, p, o2, p2, o3, p3) {&&o##p##o2##p2##o3##p3, 3, {{o, p}, {o2, p2}, {o3, p3}}},
#define ENTRY4(o, p, o2, p2, o3, p3, o4, p4)                                                       \
    {&&o##p##o2##p2##o3##p3##o4##p4, 4, {{o, p}, {o2, p2}, {o3, p3}, {o4, p4}}},

/* Without a board it only returns its handlers, whose labels cannot be named from outside. */
__attribute__((noinline)) static const handler *interpret(board *b) {
    static const handler handlers[] = {
        SINGLES(ENTRY1) PAIRS(ENTRY2) TRIPLES(ENTRY3) QUADS(ENTRY4) {.code = &&leave}};
    _Static_assert(sizeof handlers <= MAX_HANDLERS * sizeof *handlers, "too many handlers");
    if (!b)
        return handlers;
    core c = {b, b->first_instruction + (b->m.cpu.pc - b->first_pc), b->time, b->next_event,
              b->last_access, b->m.r};
    NEXT;
    SINGLES(CODE1) PAIRS(CODE2) TRIPLES(CODE3) QUADS(CODE4)
leave:
    b->m.cpu.pc = (uint16_t)program_counter(&c);
    b->m.r = c.r;
    b->next_event = c.next_event;
    b->last_access = c.last_access;
    b->time = c.time;
    return NULL;
}
// clang-format on

const handler *cpu_handlers(void) { return interpret(NULL); }

void cpu_run_common(board *b) {
    /* Only jumps look at the count, so stop while the longest run still fits. */
    const int32_t room = FRAME_INSTRUCTIONS - b->program->longest_run - b->instructions;
    if (room <= 0 || !(b->m.cpu.pc & CARTRIDGE))
        return;
    map_rom(b);
    b->last_time = (uint64_t)b->write_limit * CYCLE;
    b->time = (uint64_t)b->m.cycle * CYCLE + (uint64_t)(NEAR_LIMIT - room);
    interpret(b);
    b->m.cycle = (int64_t)(b->time / CYCLE);
    b->instructions += (int32_t)(b->time % CYCLE) - (NEAR_LIMIT - room);
}
