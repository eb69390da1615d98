/* The rules that a row of games.def cannot say. Each amends what the row has read. */
#ifndef ATARI_SPECIAL_RULES_H
#define ATARI_SPECIAL_RULES_H

#include <string.h>

#include "notation.h"
#include "rules.h"

#define AMEND(name)                                                                                \
    static void name(__attribute__((unused)) const machine *m, __attribute__((unused)) int mode,   \
                     __attribute__((unused)) const standing *before, standing *now)

/* The byte at the previous judging; it uses the first word of memory. */
static int32_t previously(standing *now, int32_t byte) {
    int32_t old = now->memory[0];
    now->memory[0] = byte;
    return old;
}

static bool ever(standing *now, bool condition) { return now->memory[0] |= condition; }

/* The row's score is 1 for a win and -1 for a loss, and is paid from then on. */
AMEND(board_game) {
    now->reward = now->score ? now->score : before->reward;
    now->over |= before->over || now->score;
}

AMEND(adventure) { now->reward = ever(now, now->score); }

static int32_t backgammon_result(const machine *m) {
    int mine = -SIGNED(0), theirs = SIGNED(14);
    for (int point = 1; point <= 27; point++)
        if (point != 14)
            *(SIGNED(point) < 0 ? &mine : &theirs) += SIGNED(point) < 0 ? -SIGNED(point) : R(point);
    int8_t my_off = (int8_t)-SIGNED(0), their_off = SIGNED(14);
    if ((int8_t)(mine + SIGNED(0)) + my_off != 15 || (int8_t)(theirs - their_off) + their_off != 15)
        return 0;
    return my_off == 15 ? 1 : -(their_off == 15);
}

/* The count drops early, while the ship still flies. */
AMEND(beam_rider) {
    int32_t lives = 3 + now->memory[0];
    if (now->lives == lives - 1 && R(12) != 1)
        now->lives = lives;
    now->memory[0] = now->lives - 3;
}

static bool blackjack_bust(const machine *m) { return R(6) == 0x0b && R(9) == 0xbb; }

static int32_t boxer(const machine *m, uint8_t at) { return R(at) == 0xc0 ? 100 : from_bcd(R(at)); }

AMEND(breakout) { now->over &= ever(now, R(57) == 5); }

AMEND(casino) {
    bool locked = R(83) & 0x80;
    if (R(84) == 3) {
        now->over = now->score > 0 && R(30) == 0xaa;
        return;
    }
    now->over = !now->score || (locked && R(30));
    if (locked)
        now->reward = before->reward;
}

AMEND(chopper_command) { now->over &= ever(now, R(66) & 1); }

/* Going back a level, or losing points, means that the game has begun again. */
AMEND(darkchambers) {
    bool went_back = R(85) < now->memory[0];
    if (!went_back)
        now->memory[0] = R(85);
    if (went_back || now->reward < 0) {
        now->score = before->score;
        now->reward = 0;
        now->over = true;
    }
    now->over |= before->over;
}

AMEND(hangman) { now->over = (previously(now, R(113)) == 255 && !R(113)) || now->reward; }

AMEND(haunted_house) { now->reward = (R(25) == 0x44 ? 100 : 0) - (now->reward != 0); }

AMEND(journey_escape) { now->reward = now->reward == 50000 ? 0 : now->reward; }

static bool klax_bin_is_full(const machine *m) {
    for (int at = 51; at <= 75; at++)
        if (R(at) == 0 || (R(at) < 16 && R(at) % 4 == 2))
            return false;
    return true;
}

/* A hole pays par less strokes. The count on show wraps, and gives way to the par at times. */
AMEND(miniature_golf) {
    int32_t *hole = &now->memory[0], *par = hole + 1, *shown = hole + 2, *carried = hole + 3,
            *start = hole + 4;
    now->over = before->over;
    if (BCD(47) != *hole) {
        int32_t strokes = *shown + *carried - *start;
        now->reward = strokes > 0 ? *par - strokes : 0;
        now->over |= !BCD(47);
        *hole = BCD(47);
        *carried = 0;
        *start = *shown;
    }
    if (BCD(8)) {
        *par = BCD(8);
    } else {
        *carried += BCD(7) < *shown ? *shown : 0;
        *shown = BCD(7);
    }
}

AMEND(othello) {
    now->memory[0] = R(64) ? 0 : now->memory[0] + 1;
    now->over = now->memory[0] > 50;
}

AMEND(qbert) {
    int32_t spare = SIGNED(8), earlier = previously(now, spare - 2) + 2;
    now->memory[1] += spare == earlier - 1;
    now->lives = 4 - now->memory[1];
    now->over = spare == -2 || (spare == 2 && earlier == -1);
}

AMEND(riverraid) { now->over = previously(now, R(64)) == 0x59 && R(64) == 0x58; }

AMEND(star_gunner) { now->lives = ever(now, R(7) == 5) ? now->lives : 5; }

AMEND(superman) { now->reward = now->over ? now->score : 0; }

/* The row's score is the lead in games; between games, points are paid. */
AMEND(tennis) {
    int32_t points = R(69) - R(70), earlier = previously(now, points);
    now->reward = now->reward ? now->reward : points - earlier;
}

/* The row's score is the result, paid on each frame that shows it. */
AMEND(decided_game) {
    now->reward = now->score;
    now->over |= before->over || now->score;
}

/* The row's lives count only at times. Before that they are `at_first`. */
static void hold_lives(standing *now, bool valid, int32_t at_first) {
    if (valid)
        now->memory[0] = now->lives - at_first;
    now->lives = now->memory[0] + at_first;
}

AMEND(time_pilot) { hold_lives(now, LO(0) == 2, 5); }

static int32_t checkers_result(const machine *m) {
    bool black = false, white = false;
    for (int at = 0; at < 35; at++) {
        black |= at % 9 != 8 && (R(at) == 0x10 || R(at) == 0x20);
        white |= at % 9 != 8 && (R(at) == 0x90 || R(at) == 0xa0);
    }
    return !black ? -1 : !white;
}

AMEND(video_checkers) {
    now->score *= mode > 10 ? -1 : 1;
    board_game(m, mode, before, now);
}

static int32_t finished_faces(const machine *m) {
    int32_t faces = 0;
    for (int at = 32; at < 86; at += 9)
        faces += !memcmp(&R(at), &R(at + 1), 8);
    return faces;
}

AMEND(video_cube) {
    if (previously(now, R(91)) == 255 && !R(91)) {
        now->reward = -1;
        now->over = true;
    }
}

AMEND(wizard_of_wor) { hold_lives(now, !(R(87) & 1), 3); }

AMEND(word_zapper) {
    if (!R(79))
        *now = (standing){before->score, before->reward, now->lives, before->over, {0}};
}

#endif
