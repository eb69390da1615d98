/* Enough of raylib's names for an env's drawing code to compile. That code is never called, and
 * the linker drops it, so functions that return no struct need no declaration. Should a step
 * reach a function that is not defined here, the link fails and names it. */
#ifndef RAYLIB_H
#define RAYLIB_H

#include <stdarg.h>
#include <stdbool.h>

#ifndef PI
#define PI 3.14159265358979323846f
#endif
#define DEG2RAD (PI / 180.0f)
#define RAD2DEG (180.0f / PI)
#define CLITERAL(type) (type)
#define RL_MALLOC malloc
#define RL_CALLOC calloc
#define RL_FREE free

/* clang-format off */
typedef struct Vector2 { float x, y; } Vector2;
typedef struct Vector3 { float x, y, z; } Vector3;
typedef struct Vector4 { float x, y, z, w; } Vector4, Quaternion;
typedef struct Matrix { float m0, m4, m8, m12, m1, m5, m9, m13, m2, m6, m10, m14, m3, m7, m11, m15; } Matrix;
typedef struct Color { unsigned char r, g, b, a; } Color;
typedef struct Rectangle { float x, y, width, height; } Rectangle;
typedef struct Image { void *data; int width, height, mipmaps, format; } Image;
typedef struct Texture { unsigned id; int width, height, mipmaps, format; } Texture, Texture2D;
typedef struct RenderTexture { unsigned id; Texture texture, depth; } RenderTexture, RenderTexture2D;
typedef struct Font { int baseSize, glyphCount; Texture texture; } Font;
typedef struct Camera2D { Vector2 offset, target; float rotation, zoom; } Camera2D;
typedef struct Camera3D { Vector3 position, target, up; float fovy; int projection; } Camera3D, Camera;
typedef struct Shader { unsigned id; int *locs; } Shader;
typedef struct MaterialMap { Texture texture; Color color; float value; } MaterialMap;
typedef struct Material { Shader shader; MaterialMap *maps; } Material;
typedef struct Transform { Vector3 translation; Quaternion rotation; Vector3 scale; } Transform;
typedef struct Ray { Vector3 position, direction; } Ray;
typedef struct RayCollision { bool hit; float distance; Vector3 point, normal; } RayCollision;
typedef struct BoundingBox { Vector3 min, max; } BoundingBox;
typedef struct Sound { unsigned frameCount; } Sound;
typedef struct Music { unsigned frameCount; bool looping; } Music;
typedef struct ModelAnimation { int boneCount, frameCount; Transform **framePoses; char name[32]; } ModelAnimation;
typedef struct Mesh {
    int vertexCount, triangleCount;
    float *vertices, *texcoords, *normals;
    unsigned char *colors;
    unsigned short *indices;
    unsigned vaoId, *vboId;
} Mesh;
typedef struct Model {
    Matrix transform;
    int meshCount, materialCount, boneCount, *meshMaterial;
    Mesh *meshes;
    Material *materials;
} Model;

enum {
    KEY_NULL, KEY_A, KEY_B, KEY_C, KEY_D, KEY_E, KEY_F, KEY_G, KEY_H, KEY_I, KEY_J, KEY_K, KEY_L,
    KEY_M, KEY_N, KEY_O, KEY_P, KEY_Q, KEY_R, KEY_S, KEY_T, KEY_U, KEY_V, KEY_W, KEY_X, KEY_Y,
    KEY_Z, KEY_ZERO, KEY_ONE, KEY_TWO, KEY_THREE, KEY_FOUR, KEY_FIVE, KEY_SIX, KEY_SEVEN,
    KEY_EIGHT, KEY_NINE, KEY_UP, KEY_DOWN, KEY_LEFT, KEY_RIGHT, KEY_BACKSPACE, KEY_COMMA,
    KEY_DELETE, KEY_END, KEY_ENTER, KEY_EQUAL, KEY_ESCAPE, KEY_GRAVE, KEY_HOME, KEY_KP_ADD,
    KEY_KP_SUBTRACT, KEY_LEFT_ALT, KEY_LEFT_BRACKET, KEY_LEFT_CONTROL, KEY_LEFT_SHIFT, KEY_MINUS,
    KEY_PAGE_DOWN, KEY_PAGE_UP, KEY_PERIOD, KEY_RIGHT_ALT, KEY_RIGHT_BRACKET, KEY_RIGHT_CONTROL,
    KEY_RIGHT_SHIFT, KEY_SLASH, KEY_SPACE, KEY_TAB, KEY_F1, KEY_F2, KEY_F3, KEY_F4, KEY_F5, KEY_F6,
    KEY_F7, KEY_F8, KEY_F9, KEY_F10, KEY_F11, KEY_F12,
    MOUSE_BUTTON_LEFT, MOUSE_BUTTON_MIDDLE, MOUSE_BUTTON_RIGHT, MOUSE_LEFT_BUTTON,
    MOUSE_MIDDLE_BUTTON, MOUSE_RIGHT_BUTTON, MOUSE_CURSOR_DEFAULT, MOUSE_CURSOR_POINTING_HAND,
    BLEND_ADDITIVE, BLEND_ALPHA, BLEND_MULTIPLIED,
    CAMERA_CUSTOM, CAMERA_FIRST_PERSON, CAMERA_FREE, CAMERA_ORBITAL, CAMERA_ORTHOGRAPHIC,
    CAMERA_PERSPECTIVE, CAMERA_THIRD_PERSON,
    FLAG_MSAA_4X_HINT, FLAG_VSYNC_HINT, FLAG_WINDOW_HIDDEN, FLAG_WINDOW_HIGHDPI,
    FLAG_WINDOW_RESIZABLE,
    LOG_DEBUG, LOG_ERROR, LOG_FATAL, LOG_INFO, LOG_NONE, LOG_WARNING,
    MATERIAL_MAP_ALBEDO, MATERIAL_MAP_DIFFUSE, PIXELFORMAT_UNCOMPRESSED_GRAYSCALE,
    PIXELFORMAT_UNCOMPRESSED_R8G8B8, PIXELFORMAT_UNCOMPRESSED_R8G8B8A8,
    SHADER_LOC_MATRIX_MODEL, SHADER_LOC_VECTOR_VIEW, SHADER_UNIFORM_FLOAT, SHADER_UNIFORM_INT,
    SHADER_UNIFORM_VEC2, SHADER_UNIFORM_VEC3, SHADER_UNIFORM_VEC4,
    TEXTURE_FILTER_BILINEAR, TEXTURE_FILTER_POINT,
};
/* clang-format on */

/* The values are raylib's, since an env may paint its observations with them. */
#define ES_OPAQUE(rgb) ((Color){(rgb) / 65536, (rgb) / 256 % 256, (rgb) % 256, 255})
#define BLANK ((Color){0, 0, 0, 0})
#define BEIGE ES_OPAQUE(0xd3b083)
#define BLACK ES_OPAQUE(0x000000)
#define BLUE ES_OPAQUE(0x0079f1)
#define BROWN ES_OPAQUE(0x7f6a4f)
#define DARKBLUE ES_OPAQUE(0x0052ac)
#define DARKBROWN ES_OPAQUE(0x4c3f2f)
#define DARKGRAY ES_OPAQUE(0x505050)
#define DARKGREEN ES_OPAQUE(0x00752c)
#define DARKPURPLE ES_OPAQUE(0x701f7e)
#define GOLD ES_OPAQUE(0xffcb00)
#define GRAY ES_OPAQUE(0x828282)
#define GREEN ES_OPAQUE(0x00e430)
#define LIGHTGRAY ES_OPAQUE(0xc8c8c8)
#define LIME ES_OPAQUE(0x009e2f)
#define MAGENTA ES_OPAQUE(0xff00ff)
#define MAROON ES_OPAQUE(0xbe2137)
#define ORANGE ES_OPAQUE(0xffa100)
#define PINK ES_OPAQUE(0xff6dc2)
#define PURPLE ES_OPAQUE(0xc87aff)
#define RAYWHITE ES_OPAQUE(0xf5f5f5)
#define RED ES_OPAQUE(0xe62937)
#define SKYBLUE ES_OPAQUE(0x66bfff)
#define VIOLET ES_OPAQUE(0x873cbe)
#define WHITE ES_OPAQUE(0xffffff)
#define YELLOW ES_OPAQUE(0xfdf900)

/* These take any arguments. */
Color ColorAlpha(), ColorBrightness(), ColorFromHSV(), ColorLerp(), ColorTint(), Fade(), GetColor();
Vector2 GetMouseDelta(), GetMousePosition(), GetScreenToWorld2D(), GetSplinePointBezierQuad(),
    GetWorldToScreen(), GetWorldToScreen2D(), MeasureTextEx();
Image GenImageChecked(), GenImageColor(), ImageCopy(), LoadImage(), LoadImageFromScreen(),
    LoadImageFromTexture();
Texture LoadTexture(), LoadTextureFromImage();
RenderTexture LoadRenderTexture();
Font GetFontDefault(), LoadFont(), LoadFontEx();
Shader LoadShader(), LoadShaderFromMemory();
Mesh GenMeshCube(), GenMeshCylinder(), GenMeshHeightmap(), GenMeshPlane(), GenMeshSphere();
Model LoadModel(), LoadModelFromMesh();
ModelAnimation *LoadModelAnimations();
Material LoadMaterialDefault();
BoundingBox GetModelBoundingBox();
Ray GetMouseRay(), GetScreenToWorldRay();
RayCollision GetRayCollisionBox(), GetRayCollisionSphere();
Sound LoadSound();
Music LoadMusicStream();
const char *TextFormat();

/* What c_step and c_close commonly call: there is no window, and nobody at the keys. */
#define IsWindowReady() false
#define WindowShouldClose() false
#define IsKeyDown(key) false
#define IsKeyPressed(key) false
#define IsKeyReleased(key) false
#define IsMouseButtonDown(button) false
#define IsMouseButtonPressed(button) false
#define GetMouseX() 0
#define GetMouseY() 0
#define GetTime() 0.0
#define CloseWindow() ((void)0)
#define TraceLog(...) ((void)0)
#define UnloadFont(...) ((void)0)
#define UnloadImage(...) ((void)0)
#define UnloadMesh(...) ((void)0)
#define UnloadModel(...) ((void)0)
#define UnloadModelAnimations(...) ((void)0)
#define UnloadRenderTexture(...) ((void)0)
#define UnloadShader(...) ((void)0)
#define UnloadSound(...) ((void)0)
#define UnloadTexture(...) ((void)0)

#endif
