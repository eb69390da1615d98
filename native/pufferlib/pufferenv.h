/* What a PufferLib 5.0 env includes, once it has defined obs_t. es_agents.h follows the env. */
#ifndef ES_PUFFERENV_H
#define ES_PUFFERENV_H

#include <math.h>

#include "ini.h"
#include "raylib.h"

#define PUF_CPU 0
#define PUF_GPU 1
#ifndef PUF_BACKEND
#define PUF_BACKEND PUF_CPU
#endif

typedef struct Env Env;
typedef struct Log Log;

typedef struct Agent {
    obs_t *observations;
    float *actions, *rewards, *terminals;
    unsigned char *action_mask;
    int policy;
} Agent;

void puf_init(Env *, Dict *), puf_log(Log *, Dict *);
void puf_reset(Env *), puf_step(Env *), puf_render(Env *), puf_close(Env *);

#ifndef PUF_HAS_BOT_POLICY
#define puf_set_bot_policy(env, policy) ((void)0)
#endif

/* The upper half of a float32. */
typedef uint16_t bf16;
typedef union es_float_bits {
    float number;
    uint32_t bits;
} es_float_bits;

static inline bf16 f32_to_bf16(float x) { return (es_float_bits){.number = x}.bits / 65536; }
static inline float bf16_to_f32(bf16 x) { return (es_float_bits){.bits = x * 65536u}.number; }

#ifdef __AVX2__
#include <immintrin.h>
static inline void store_f32x8_as_bf16(bf16 *to, __m256 eight) {
    for (int i = 0; i < 8; i++)
        to[i] = f32_to_bf16(eight[i]);
}
#endif

/* For drawing code, which the linker drops; see stand_ins/raylib.h. */
typedef struct PvaClip {
    Model model;
    int frame_count, frame_start, frame_end, mesh_count;
    float fps;
    unsigned flags;
} PvaClip;

PvaClip *pva_load_clip();
#define pva_unload_clip(clip) ((void)0)
#define puf_web_vsync() ((void)0)

#endif
