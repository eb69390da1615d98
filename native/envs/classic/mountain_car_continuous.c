/* MountainCarContinuous-v0: rock a car out of a valley, paying for the force that it uses. */
#define GOAL 0.45
#define POWER 0.0015f

#include "mountain.h"

ES_INLINE float clip_float(float x, float low, float high) {
    x = x > low ? x : low;
    return x < high ? x : high;
}

/* Gymnasium steps this env in float32, which decides on which step the car meets wall or flag. */
ES_INLINE void advance(int count, column *restrict state, const float *restrict action) {
    for (int i = 0; i < count; i++) {
        float position = (float)state[POSITION][i], velocity = (float)state[VELOCITY][i];
        velocity +=
            clip_float(action[i], -1, 1) * POWER - (float)(GRAVITY * sine_cosine(3 * position).cos);
        velocity = clip_float(velocity, (float)-MAX_SPEED, (float)MAX_SPEED);
        position = clip_float(position + velocity, (float)MIN_POSITION, (float)MAX_POSITION);
        float slowest = position == (float)MIN_POSITION ? 0 : -1; /* The wall stops the car. */
        state[POSITION][i] = position;
        state[VELOCITY][i] = clip_float(velocity, slowest, 1);
    }
}

ES_INLINE void report(int count, column *restrict state, const float *restrict action,
                      float goal_velocity, float *restrict obs, float *restrict reward,
                      uint8_t *restrict terminated) {
    for (int i = 0; i < count; i++) {
        bool over = ((float)state[POSITION][i] >= (float)GOAL) &
                    ((float)state[VELOCITY][i] >= goal_velocity);
        observe(state, i, obs + COLUMNS * i);
        reward[i] = (float)(100 * over - 0.1 * ((double)action[i] * action[i]));
        terminated[i] = over;
    }
}

ES_INLINE void step_lanes(es_block *block) {
    advance(block->count, block->state, block->box_action);
    report(block->count, block->state, block->box_action,
           (float)block->options[GOAL_VELOCITY].number, block->obs[0], block->reward,
           block->terminated);
}

ES_VECTORIZE(step_block, step_lanes)

ES_EXPORT(.name = "MountainCarContinuous-v0",
          .summary = "Drive a car out of a valley on little fuel", .step_block = step_block,
          MOUNTAIN_CAR(.actions = {.size = 1, .low = -1, .high = 1}, .max_episode_steps = 999));
