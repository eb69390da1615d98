#include "tia.h"

// clang-format off
const tia_write_rule tia_write_rules[TIA_ADDRESSES] = {
    [VSYNC] = {0, WRITE_TIMING}, [VBLANK] = {0x02, WRITE_TIMING}, [WSYNC] = {0, WRITE_WSYNC},
    [NUSIZ0] = {0x37, WRITE_STROBE}, [NUSIZ1] = {0x37, WRITE_STROBE},
    [COLUP0] = {0xfe}, [COLUP1] = {0xfe}, [COLUPF] = {0xfe}, [COLUBK] = {0xfe},
    [CTRLPF] = {0x37, WRITE_STROBE}, [REFP0] = {0x08}, [REFP1] = {0x08},
    [PF0] = {0xf0}, [PF1] = {0xff}, [PF2] = {0xff},
    [RESP0] = {0, WRITE_STROBE}, [RESP1] = {0, WRITE_STROBE}, [RESM0] = {0, WRITE_STROBE},
    [RESM1] = {0, WRITE_STROBE}, [RESBL] = {0, WRITE_STROBE},
    [GRP0] = {0xff, WRITE_GRP0}, [GRP1] = {0xff, WRITE_GRP1},
    [ENAM0] = {0x02}, [ENAM1] = {0x02}, [ENABL] = {0x02},
    [HMP0] = {0xf0}, [HMP1] = {0xf0}, [HMM0] = {0xf0}, [HMM1] = {0xf0}, [HMBL] = {0xf0},
    [VDELP0] = {0x01}, [VDELP1] = {0x01}, [VDELBL] = {0x01}, [RESMP0] = {0x02}, [RESMP1] = {0x02},
    [HMOVE] = {0, WRITE_STROBE}, [HMCLR] = {0, WRITE_HMCLR}, [CXCLR] = {0, WRITE_STROBE},
};
// clang-format on

void tia_update_inputs(board *b) {
    const tia_ports *ports = &b->m.ports;
    for (int input = 0; input < 8; input++) {
        int32_t time = input < INPUTS ? ports->charge_times[input] : ALWAYS_LOW;
        int64_t charged = ports->charge_cycle + time;
        /* In ALE, a paddle that was charged before the frame began reads low. */
        bool low = time == ALWAYS_LOW || ports->dumping || charged < ports->frame_start;
        b->high_after[input] = time == ALWAYS_HIGH ? -1 : low ? INT64_MAX : charged;
    }
}

void tia_catch_up(board *b, uint32_t cycle) {
    *b->next_event = make_event(cycle, FLUSH, 0);
    b->beam.play(&b->beam, b->unplayed, b->next_event + 1);
    b->unplayed = b->next_event;
}

uint8_t tia_read(board *b, uint32_t address) {
    uint32_t reg = address % 16, cycle = tia_event_cycle(b->m.cycle), driven;
    b->last_access = make_event(cycle, NO_EFFECT, 0);
    if (reg < FIRST_INPUT) {
        tia_catch_up(b, cycle);
        driven = (b->beam.v.collisions >> 2 * reg & 3u) << 6;
    } else {
        driven = b->m.cycle > b->high_after[reg - FIRST_INPUT] ? 0x80 : 0;
    }
    return (uint8_t)(driven | (b->m.bus & 0x3f));
}

static void write_vsync(board *b, uint8_t value) {
    tia_ports *ports = &b->m.ports;
    if (value & 2) {
        ports->vsync_armed = 1;
        ports->vsync_cycle = b->m.cycle;
    } else if (ports->vsync_armed && b->m.cycle - ports->vsync_cycle >= LINE_CYCLES) {
        ports->vsync_armed = 0;
        b->frame_over = true;
    }
}

static void write_dump(board *b, uint8_t dumping) {
    tia_ports *ports = &b->m.ports;
    if (dumping == ports->dumping)
        return;
    if (!dumping)
        ports->charge_cycle = b->m.cycle;
    ports->dumping = dumping;
    tia_update_inputs(b);
}

void tia_write(board *b, uint32_t address, uint8_t value) {
    uint32_t reg = address % TIA_ADDRESSES, cycle = tia_event_cycle(b->m.cycle);
    tia_write_rule rule = tia_write_rules[reg];
    tia_note_write(b->written, rule.kind, reg, value & rule.bits);
    *b->next_event++ = b->last_access = make_event(cycle, reg, value & rule.bits);
    if (b->m.cycle >= b->write_limit)
        b->frame_over = true;
    if (reg == VSYNC)
        write_vsync(b, value);
    else if (reg == VBLANK)
        write_dump(b, value >> 7);
    else if (reg == WSYNC && b->after_read)
        b->m.cycle += tia_wait(cycle);
}
