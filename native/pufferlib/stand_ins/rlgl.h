/* See raylib.h. */
#ifndef RLGL_H
#define RLGL_H

enum {
    RL_BLEND_CUSTOM_SEPARATE,
    RL_FUNC_ADD,
    RL_LINES,
    RL_MAX,
    RL_ONE,
    RL_ONE_MINUS_SRC_ALPHA,
    RL_QUADS,
    RL_SRC_ALPHA,
    RL_TRIANGLES
};

#endif
