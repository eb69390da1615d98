/* MountainCar-v0: rock an underpowered car out of a valley, pushing left, not at all, or right. */
#define GOAL 0.5
#define FORCE 0.001

#include "mountain.h"

ES_INLINE void advance(int count, column *restrict state, const int32_t *restrict action) {
    for (int i = 0; i < count; i++) {
        double pull = (action[i] - 1) * FORCE - GRAVITY * sine_cosine(3 * state[POSITION][i]).cos;
        double velocity = clip(state[VELOCITY][i] + pull, -MAX_SPEED, MAX_SPEED);
        double position = clip(state[POSITION][i] + velocity, MIN_POSITION, MAX_POSITION);
        state[POSITION][i] = position;
        state[VELOCITY][i] = (position == MIN_POSITION) & (velocity < 0) ? 0 : velocity;
    }
}

ES_INLINE void report(int count, column *restrict state, double goal_velocity, float *restrict obs,
                      float *restrict reward, uint8_t *restrict terminated) {
    for (int i = 0; i < count; i++) {
        observe(state, i, obs + COLUMNS * i);
        reward[i] = -1;
        terminated[i] = (state[POSITION][i] >= GOAL) & (state[VELOCITY][i] >= goal_velocity);
    }
}

ES_INLINE void step_lanes(es_block *block) {
    advance(block->count, block->state, block->action);
    report(block->count, block->state, block->options[GOAL_VELOCITY].number, block->obs[0],
           block->reward, block->terminated);
}

ES_VECTORIZE(step_block, step_lanes)

ES_EXPORT(.name = "MountainCar-v0", .summary = "Drive an underpowered car out of a valley",
          .step_block = step_block, MOUNTAIN_CAR(.actions = {.n = 3}, .max_episode_steps = 200));
