#include "console.h"

#include <stdlib.h>

#include "program.h"
#include "tia.h"

enum { POWER_ON_SEED = 4753849, LONG_AGO = -(1 << 24) };

const char *model_open(model *model, const television *tv, es_width width, cartridge_type type,
                       const uint8_t *rom, size_t size) {
    board *b = aligned_alloc(_Alignof(board), sizeof *b);
    program *code = calloc(1, sizeof *code);
    const char *error = NULL;
    if (!b || !code)
        error = "there is not enough memory";
    else if (!cartridge_insert(&code->cart, type, rom, size))
        error = "the ROM has the wrong size for this game";
    if (error) {
        free(b);
        free(code);
        return error;
    }
    memset(b, 0, offsetof(board, events));
    memset(b->window_slices, 0xff, sizeof b->window_slices);
    program_decode(code);
    b->program = code;
    b->cart = &code->cart;
    *model = (struct model){.display = {*tv, width}, .board = b};
    return NULL;
}

void model_close(model *model) {
    free((void *)model->board->program);
    free(model->board);
}

void console_power_on(console *c, const model *model) {
    memset(&c->m, 0, sizeof c->m);
    c->model = model;
    c->m.cart.dpc.random = 1;
    twister_seed(&c->random, POWER_ON_SEED);
    for (size_t i = 0; i < sizeof c->m.ram; i++)
        c->m.ram[i] = (uint8_t)twister_draw(&c->random);
    twister_draw(&c->random);
}

void console_reset(console *c) {
    machine *m = &c->m;
    const cartridge *cart = c->model->board->cart;
    m->cycle = 0;
    m->riot = (riot){.start = (uint8_t)(25 + twister_draw(&c->random) % 75), .shift = 6};
    m->ports = (tia_ports){0};
    m->video = (video){0}; /* With `top` at 0 until a frame starts, as in ALE. */
    screen_clear(&c->screens[0]);
    screen_clear(&c->screens[1]);
    cartridge_reset(cart, &m->cart, &c->random);
    m->r = (registers){.nz = 1};
    m->cpu = (control){.stack = 0xff, .pc = cartridge_read(cart, &m->cart, 0xfffc, 0)};
    m->bus = cartridge_read(cart, &m->cart, 0xfffd, 0); /* Star Gunner's first opcode. */
    m->cpu.pc |= (uint16_t)(m->bus << 8);
}

void console_imitate(console *c, const console *other) {
    c->m = other->m;
    c->model = other->model;
    for (int i = 0; i < 2; i++)
        screen_copy(&c->screens[i], &other->screens[i], &c->model->display);
}

bool console_is_redrawn(const console *c) {
    const display *d = &c->model->display;
    return screen_is_whole(&c->screens[0], d) && screen_is_whole(&c->screens[1], d);
}

static int64_t moved_back(int64_t cycle, int64_t by) {
    return cycle - by > LONG_AGO ? cycle - by : LONG_AGO;
}

/* The current line becomes line 0, and every time that the machine holds moves with it. */
static void start_frame(machine *m, const television *tv) {
    video *v = &m->video;
    const int64_t phase = m->cycle % LINE_CYCLES, shift = m->cycle - phase;
    v->hmove_cycle = (int32_t)moved_back(v->hmove_cycle, tia_event_cycle(m->cycle) - phase);
    m->cycle = m->ports.frame_start = (uint8_t)phase;
    m->ports.vsync_cycle = moved_back(m->ports.vsync_cycle, shift);
    m->ports.charge_cycle = moved_back(m->ports.charge_cycle, shift);
    m->riot.written -= (uint32_t)shift;
    m->cart.dpc.music_cycle -= (uint32_t)shift;
    m->front ^= 1;
    v->bar = v->next_bar || (v->bar && v->x < 8);
    v->next_bar = 0;
    v->line = v->x = 0;
    v->phase = ABOVE_WINDOW;
    v->top = (uint8_t)tv->first_line;
    v->colourless = tv->pal && m->ports.odd_frame;
}

static void run_cpu(board *b, const television *tv) {
    memcpy(b->written, b->m.video.reg, sizeof b->written);
    b->write_limit = ((tv->pal ? PAL_LAST_LINE : NTSC_LAST_LINE) + 1) * LINE_CYCLES;
    b->next_event = b->unplayed = b->events;
    b->last_access = 0;
    b->instructions = 0;
    b->frame_over = false;
    tia_update_inputs(b);
    while (!b->frame_over && !b->m.cpu.jammed && b->instructions < FRAME_INSTRUCTIONS) {
        cpu_run_common(b);
        cpu_step(b);
    }
    b->m.bus = b->m.ram[127]; /* ALE now copies out the RAM. */
    *b->next_event++ = b->last_access | NO_EFFECT << 8;
    tia_catch_up(b, 0);
}

bool console_run_frame(console *c, uint8_t *canvas, const uint8_t *palette) {
    const display *d = &c->model->display;
    board *b = c->model->board;
    machine *m = &b->m;
    *m = c->m;
    if (m->unfinished)
        canvas = NULL;
    else
        start_frame(m, &d->tv);
    beam_begin(&b->beam, &m->video, &d->tv, d->width, true, canvas, palette);
    run_cpu(b, &d->tv);

    screen *front = &c->screens[m->front];
    screen_record(front, d, &m->video, &b->beam.v, b->events,
                  (int32_t)(b->next_event - b->events) + 1);
    m->video = b->beam.v;
    int64_t line = m->cycle / LINE_CYCLES, row = line - d->tv.first_line;
    if (b->frame_over)
        m->ports.odd_frame = line & 1;
    else if (!m->unfinished && row < d->tv.height)
        screen_dim(front, d, row < 0 ? 0 : (int32_t)row);
    m->unfinished = !b->frame_over;
    c->m = *m;
    return canvas && b->frame_over && video_drawn(&m->video, &d->tv) == d->tv.height * WIDTH;
}

static bool video_is_sound(const video *v, const television *tv) {
    for (int object = 0; object < OBJECTS; object++)
        if (v->position[object] >= WIDTH)
            return false;
    for (int reg = 0; reg < TIA_ADDRESSES; reg++)
        if (v->reg[reg] & ~tia_write_rules[reg].bits)
            return false;
    if (v->line < 0 || v->line >= tv->first_line + tv->height)
        return false;
    bool in_window = v->line >= v->top && v->x >= 0 && v->x <= WIDTH;
    return (v->top == 0 || v->top == tv->first_line) && v->phase <= BELOW_WINDOW &&
           (v->phase == IN_WINDOW ? in_window : v->x == 0) && v->stars <= 4 &&
           (v->reflected | v->bar | v->next_bar | v->colourless) <= 1 &&
           v->hmove_cycle >= LONG_AGO && v->hmove_cycle <= -LONG_AGO;
}

static bool is_recent(int64_t cycle) { return cycle >= LONG_AGO && cycle < INT64_C(1) << 46; }

bool machine_is_sound(const machine *m, const model *model) {
    const cartridge *cart = model->board->cart;
    const uint8_t *slices = m->cart.slices;
    for (int quarter = 0; quarter < 4; quarter++) {
        bool whole_bank = slices[quarter] == slices[0] / 4 * 4 + quarter;
        if (slices[quarter] >= cart->program_size / SLICE || !(whole_bank || cart->type == CART_E0))
            return false;
    }
    double fraction = m->cart.dpc.music_fraction;
    return (m->r.a | m->r.x | m->r.y) <= 0xff && m->r.carry <= 1 && m->front <= 1 &&
           m->riot.shift <= 10 && fraction >= 0 && fraction < 1 && m->cycle >= 0 &&
           is_recent(m->cycle) && is_recent(m->ports.vsync_cycle) &&
           is_recent(m->ports.charge_cycle) && video_is_sound(&m->video, &model->display.tv);
}
