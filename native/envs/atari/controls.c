#include "controls.h"

enum { U = 1, D = 2, L = 4, R = 8 }; /* A joystick's pins. */
enum { FIRST_BUTTON = 4 };           /* Of the TIA's inputs; the paddles come first. */

static uint32_t directions(action a) {
    static const uint8_t pins[8] = {U, R, L, D, U | R, U | L, D | R, D | L};
    return a >= UP && a < ACTIONS ? pins[(a - UP) % 8] : 0;
}

static int32_t charge_time(int32_t resistance) {
    return resistance ? (int32_t)(1.6 * resistance * 0.01e-6 * 1.19e6) : ALWAYS_HIGH;
}

static void turn_paddle(controls *c, uint32_t pins) {
    int32_t turned = c->paddle + (pins & L ? PADDLE_STEP : pins & R ? -PADDLE_STEP : 0);
    turned = turned < PADDLE_LOWEST ? PADDLE_LOWEST : turned;
    c->paddle = turned > c->paddle_max ? c->paddle_max : turned;
}

void controls_press(controls *c, machine *m, action a) {
    int32_t *times = m->ports.charge_times;
    for (int input = 0; input < INPUTS; input++)
        times[input] = input < FIRST_BUTTON ? ALWAYS_LOW : ALWAYS_HIGH;
    m->riot.switches = (uint8_t)(c->difficulty << 6 | 0x3c | (a != SELECT) << 1 | (a != RESET));
    if (c->controller < FIRST_PADDLE) {
        int port = c->controller == RIGHT_JOYSTICK;
        m->riot.joysticks = (uint8_t)~(directions(a) << (port ? 0 : 4));
        if (action_fires(a))
            times[FIRST_BUTTON + port] = ALWAYS_LOW;
        return;
    }
    int mine = c->controller == SECOND_PADDLE;
    turn_paddle(c, directions(a));
    m->riot.joysticks = (uint8_t)~(action_fires(a) ? 0x80 >> mine : 0);
    times[mine] = charge_time(c->paddle);
    times[!mine] = charge_time(paddle_middle(c));
    if (mine) /* ALE gives this game paddles in the other port too, with no resistance. */
        times[2] = times[3] = ALWAYS_HIGH;
}
