/* See raylib.h. */
#ifndef RLIGHTS_H
#define RLIGHTS_H

#include "raylib.h"

#define MAX_LIGHTS 4

enum { LIGHT_DIRECTIONAL, LIGHT_POINT };

typedef struct Light {
    int type;
    bool enabled;
    Vector3 position, target;
    Color color;
} Light;

Light CreateLight();

#endif
