/* Joysticks, paddles and the console's switches: from an action to the levels on the pins. */
#ifndef ATARI_CONTROLS_H
#define ATARI_CONTROLS_H

#include "machine.h"

/* ALE's actions, by its numbers, and then two of the console's switches. */
// clang-format off
typedef enum action {
    NOOP, FIRE, UP, RIGHT, LEFT, DOWN, UP_RIGHT, UP_LEFT, DOWN_RIGHT, DOWN_LEFT,
    UP_FIRE, RIGHT_FIRE, LEFT_FIRE, DOWN_FIRE,
    UP_RIGHT_FIRE, UP_LEFT_FIRE, DOWN_RIGHT_FIRE, DOWN_LEFT_FIRE,
    ACTIONS, RESET = ACTIONS, SELECT
} action;
// clang-format on

typedef enum controller { LEFT_JOYSTICK, RIGHT_JOYSTICK, FIRST_PADDLE, SECOND_PADDLE } controller;

enum { PADDLE_LOWEST = 27450, PADDLE_HIGHEST = 790196, PADDLE_STEP = 23000 };

typedef struct controls {
    controller controller;
    int32_t difficulty;         /* Bit 0 is the left switch, and set for A. */
    int32_t paddle, paddle_max; /* Resistances. With a maximum of 0, both paddles have none. */
} controls;

static inline int32_t paddle_middle(const controls *c) {
    return c->paddle_max ? (PADDLE_LOWEST + c->paddle_max) / 2 : 0;
}

static inline bool action_fires(action a) { return a == FIRE || (a >= UP_FIRE && a < ACTIONS); }

/* Holds the action for the next frame, which also turns the paddle. */
void controls_press(controls *c, machine *m, action a);

#endif
