/* The console: its chips, and the bus between them. */
#ifndef ATARI_MACHINE_H
#define ATARI_MACHINE_H

#include "alu.h"
#include "cartridge.h"
#include "riot.h"
#include "screen.h"

/* ALE gives up on a frame after this many instructions, and resumes it in the next. */
enum { FRAME_INSTRUCTIONS = 25000 };
enum { NTSC_LAST_LINE = 290, PAL_LAST_LINE = 342 };
/* Up to the last line, BRK makes the most: three writes in seven cycles. */
enum { MAX_EVENTS = (PAL_LAST_LINE + 2) * LINE_CYCLES * 3 / 7 + 8 };

enum { INPUTS = 6, ALWAYS_LOW = INT32_MAX, ALWAYS_HIGH = -1 };

/* The TIA's timing and inputs. */
typedef struct tia_ports {
    int64_t vsync_cycle;          /* Of the last write that set VSYNC. */
    int64_t charge_cycle;         /* When the paddles' capacitors last began to charge. */
    int32_t charge_times[INPUTS]; /* How long each input takes to go high. */
    uint8_t vsync_armed, dumping;
    uint8_t frame_start; /* The cycle at which the frame began. */
    uint8_t odd_frame;   /* The last finished frame had an odd number of lines. */
    uint8_t unused[4];
} tia_ports;

/* All that the machine's future depends on, but for its pictures. It holds no pointers, and no
 * padding either, so that equal machines have equal bytes. */
typedef struct machine {
    uint8_t ram[128];
    int64_t cycle; /* From the start of the frame's first line. */
    registers r;
    control cpu;
    uint8_t bus;                /* The last byte on the data bus. */
    uint8_t front;              /* The screen being drawn into. */
    uint8_t unfinished, unused; /* The last frame ran out of instructions, and is to go on. */
    riot riot;
    video video;
    tia_ports ports;
    cartridge_state cart;
} machine;

typedef struct program program;

/* A stretch of the address space that is plain ROM: those with (address & bits) - start < size. */
typedef struct stretch {
    uint32_t bits, start, size;
} stretch;

/* A machine while it runs a frame. A worker has one, and lends it to each env in turn. */
typedef struct board {
    machine m;
    uint8_t written[TIA_REGISTERS]; /* The TIA's registers, once all events are played. */
    event last_access;              /* To the TIA, even one that changed nothing. */
    int32_t instructions;           /* Run so far in this frame. */
    bool frame_over;
    bool after_read;       /* The bus's last access. */
    int64_t write_limit;   /* From this cycle on, a write to the TIA ends the frame. */
    int64_t high_after[8]; /* For each input, the cycle after which it reads high. */
    event *next_event, *unplayed;
    const program *program;
    const cartridge *cart;
    /* cpu_run_common's own, kept here to spare the processor's registers. */
    stretch data, code;
    const uint8_t *first_byte;
    const struct instruction *first_instruction;
    uint32_t first_pc;
    uint64_t time, last_time;
    uint8_t window_slices[4]; /* What `window` holds. */
    uint8_t window[BANK];     /* For an E0 cartridge: its four slices, end to end. */
    beam beam;
    event events[MAX_EVENTS];
} board;

/* cpu.c: runs any one instruction. */
void cpu_step(board *b);

/* threaded.c: runs instructions for as long as they are of the common kinds. */
void cpu_run_common(board *b);

#endif
