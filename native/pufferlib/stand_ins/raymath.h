/* Declarations only, as in raylib.h: an env whose steps use these needs raylib's own header. */
#ifndef RAYMATH_H
#define RAYMATH_H

#include <math.h>

#include "raylib.h"

float Clamp(), Lerp(), Normalize(), Remap(), Wrap(), Vector2Distance(), Vector2DotProduct(),
    Vector2Length(), Vector3Distance(), Vector3DotProduct(), Vector3Length();
Vector2 Vector2Add(), Vector2Lerp(), Vector2Normalize(), Vector2Rotate(), Vector2Scale(),
    Vector2Subtract(), Vector2Zero();
Vector3 Vector3Add(), Vector3CrossProduct(), Vector3Lerp(), Vector3Negate(), Vector3Normalize(),
    Vector3RotateByAxisAngle(), Vector3RotateByQuaternion(), Vector3Scale(), Vector3Subtract(),
    Vector3Transform(), Vector3Zero();
Quaternion QuaternionFromAxisAngle(), QuaternionFromEuler(), QuaternionIdentity(),
    QuaternionMultiply(), QuaternionNormalize();
Matrix MatrixIdentity(), MatrixMultiply(), MatrixRotateX(), MatrixRotateXYZ(), MatrixRotateY(),
    MatrixRotateZ(), MatrixScale(), MatrixTranslate(), QuaternionToMatrix();

#endif
