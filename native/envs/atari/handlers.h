/* The instructions that cpu_run_common has code for, each as an operation and a place. */
#ifndef ATARI_HANDLERS_H
#define ATARI_HANDLERS_H

// clang-format off
#define READER(X, op) X(op, RAM) X(op, RAM_ABS) X(op, ROM) X(op, RIOT) X(op, EXTRA)
#define BY_X(X, op) X(op, RAM_X) X(op, RAM_ABX) X(op, ROM_X) X(op, EXTRA_X) X(op, TIA_X)
#define BY_Y(X, op) X(op, RAM_ABY) X(op, ROM_Y) X(op, EXTRA_Y)
#define ARITHMETIC(X, op) X(op, VALUE) READER(X, op) BY_X(X, op) BY_Y(X, op) X(op, POINTER)
#define WRITER(X, op)                                                                              \
    X(op, RAM) X(op, RAM_ABS) X(op, RIOT) X(op, EXTRA) X(op, TIA_ABS) X(op, LEVEL) X(op, STROBE)   \
    X(op, PLAYER0) X(op, PLAYER1) X(op, CLEAR) X(op, WAIT)
#define MODIFIER(X, op) X(op, RAM) X(op, RAM_X) X(op, RAM_ABS) X(op, RAM_ABX)
#define SHIFT(X, op) X(op, NONE) MODIFIER(X, op)

#define SINGLES(X)                                                                                 \
    ARITHMETIC(X, LDA) ARITHMETIC(X, ORA) ARITHMETIC(X, AND) ARITHMETIC(X, EOR)                    \
    ARITHMETIC(X, ADC) ARITHMETIC(X, SBC) ARITHMETIC(X, CMP) X(LDA, POINTER_X)                     \
    X(LDX, VALUE) READER(X, LDX) BY_Y(X, LDX) X(LDX, RAM_Y)                                        \
    X(LDY, VALUE) READER(X, LDY) BY_X(X, LDY)                                                      \
    X(CPX, VALUE) READER(X, CPX) X(CPY, VALUE) READER(X, CPY) READER(X, BIT)                       \
    X(LAX, RAM) X(LAX, POINTER) X(LAX, ROM_Y) X(NOP, NONE) X(NOP, RAM) X(NOP, INPUT)               \
    WRITER(X, STA) X(STA, RAM_X) X(STA, RAM_ABX) X(STA, RAM_ABY) X(STA, TIA_X) X(STA, TIA_ABY)     \
    X(STA, EXTRA_X) X(STA, EXTRA_Y) X(STA, POINTER)                                                \
    WRITER(X, STX) X(STX, RAM_Y) WRITER(X, STY) X(STY, RAM_X) X(STY, TIA_X)                        \
    SHIFT(X, ASL) SHIFT(X, LSR) SHIFT(X, ROL) SHIFT(X, ROR) MODIFIER(X, INC) MODIFIER(X, DEC)      \
    X(TAX, NONE) X(TAY, NONE) X(TXA, NONE) X(TYA, NONE) X(TSX, NONE) X(TXS, NONE) X(INX, NONE)     \
    X(INY, NONE) X(DEX, NONE) X(DEY, NONE) X(CLC, NONE) X(SEC, NONE) X(CLD, NONE) X(SED, NONE)     \
    X(CLV, NONE) X(CLI, NONE) X(SEI, NONE)                                                         \
    X(BPL, BRANCH) X(BMI, BRANCH) X(BVC, BRANCH) X(BVS, BRANCH) X(BCC, BRANCH) X(BCS, BRANCH)      \
    X(BNE, BRANCH) X(BEQ, BRANCH)                                                                  \
    X(PHA, STACK) X(PHP, STACK) X(PLA, STACK) X(PLP, STACK) X(RTS, STACK) X(JMP, JUMP)             \
    X(JSR, JUMP) X(JMP, VECTOR) X(LDA, TIA_ABY) X(LDA, INPUT) X(LDX, INPUT) X(LDY, INPUT)          \
    X(AND, INPUT) X(ORA, INPUT) X(BIT, INPUT) X(CMP, INPUT)                                        \
    X(LDA, TIMER_LOOP) X(LDX, TIMER_LOOP) X(LDY, TIMER_LOOP) X(BIT, TIMER_LOOP)                    \
    X(DEX, COUNT_LOOP) X(DEY, COUNT_LOOP) X(SBC, DIVIDE_LOOP)

/* Sequences that are run as one, since the jump from handler to handler costs more than most
 * instructions do. They are the commonest in the games, by a count of random play. */
#define PAIRS(X)                                                                                   \
    X(ADC, RAM, STA, RAM) X(AND, RAM, BEQ, BRANCH) X(AND, RAM, BNE, BRANCH)                        \
    X(AND, RAM, PHP, STACK) X(AND, RAM, STA, LEVEL) X(AND, VALUE, BEQ, BRANCH)                     \
    X(AND, VALUE, BNE, BRANCH) X(AND, VALUE, PHP, STACK) X(AND, VALUE, STA, RAM)                   \
    X(AND, VALUE, TAX, NONE) X(AND, VALUE, TAY, NONE) X(ASL, NONE, ASL, NONE)                      \
    X(BEQ, BRANCH, BPL, BRANCH) X(BIT, RAM, BMI, BRANCH) X(BIT, RAM, BPL, BRANCH)                  \
    X(BIT, RAM, BVS, BRANCH) X(CLC, NONE, ADC, RAM) X(CLC, NONE, ADC, VALUE)                       \
    X(CLC, NONE, LDA, RAM) X(CMP, RAM, BCC, BRANCH) X(CMP, RAM, BCS, BRANCH)                       \
    X(CMP, RAM, BEQ, BRANCH) X(CMP, RAM, BNE, BRANCH) X(CMP, RAM_X, BCC, BRANCH)                   \
    X(CMP, RAM_X, BEQ, BRANCH) X(CMP, RAM_X, BNE, BRANCH) X(CMP, VALUE, BCC, BRANCH)               \
    X(CMP, VALUE, BCS, BRANCH) X(CMP, VALUE, BEQ, BRANCH) X(CMP, VALUE, BNE, BRANCH)               \
    X(CMP, VALUE, BPL, BRANCH) X(CPX, RAM, BCC, BRANCH) X(CPX, RAM, BCS, BRANCH)                   \
    X(CPX, RAM, BEQ, BRANCH) X(CPX, RAM, BMI, BRANCH) X(CPX, RAM, BNE, BRANCH)                     \
    X(CPX, RAM, PHP, STACK) X(CPX, VALUE, BCC, BRANCH) X(CPX, VALUE, BCS, BRANCH)                  \
    X(CPX, VALUE, BEQ, BRANCH) X(CPX, VALUE, BNE, BRANCH) X(CPY, RAM, BCC, BRANCH)                 \
    X(CPY, RAM, BCS, BRANCH) X(CPY, RAM, BEQ, BRANCH) X(CPY, RAM, BNE, BRANCH)                     \
    X(CPY, RAM, PHP, STACK) X(CPY, VALUE, BCC, BRANCH) X(CPY, VALUE, BCS, BRANCH)                  \
    X(CPY, VALUE, BEQ, BRANCH) X(CPY, VALUE, BNE, BRANCH) X(DEC, RAM, BEQ, BRANCH)                 \
    X(DEC, RAM, BMI, BRANCH) X(DEC, RAM, BNE, BRANCH) X(DEC, RAM, BPL, BRANCH)                     \
    X(DEC, RAM, LDA, RAM) X(DEC, RAM, LDY, RAM) X(DEX, COUNT_LOOP, BPL, BRANCH)                    \
    X(DEX, NONE, BEQ, BRANCH) X(DEX, NONE, BMI, BRANCH) X(DEX, NONE, BNE, BRANCH)                  \
    X(DEX, NONE, BPL, BRANCH) X(DEY, COUNT_LOOP, BPL, BRANCH) X(DEY, NONE, BEQ, BRANCH)            \
    X(DEY, NONE, BMI, BRANCH) X(DEY, NONE, BNE, BRANCH) X(DEY, NONE, BPL, BRANCH)                  \
    X(DEY, NONE, STA, LEVEL) X(DEY, NONE, STY, RAM) X(EOR, RAM, AND, RAM) X(INC, RAM, INC, RAM)    \
    X(INC, RAM, LDY, RAM) X(INX, NONE, INX, NONE) X(INX, NONE, LDY, RAM) X(INY, NONE, BMI, BRANCH) \
    X(INY, NONE, STY, RAM) X(INY, NONE, TYA, NONE) X(LDA, EXTRA, STA, LEVEL)                       \
    X(LDA, POINTER, AND, POINTER) X(LDA, POINTER, AND, VALUE) X(LDA, POINTER, BEQ, BRANCH)         \
    X(LDA, POINTER, BPL, BRANCH) X(LDA, POINTER, LDY, RAM) X(LDA, POINTER, LSR, NONE)              \
    X(LDA, POINTER, ORA, POINTER) X(LDA, POINTER, STA, LEVEL) X(LDA, POINTER, STA, PLAYER0)        \
    X(LDA, POINTER, STA, PLAYER1) X(LDA, POINTER, STA, RAM) X(LDA, POINTER, STA, STROBE)           \
    X(LDA, POINTER, STA, TIA_ABS) X(LDA, POINTER, STX, LEVEL) X(LDA, POINTER, TAX, NONE)           \
    X(LDA, RAM, AND, VALUE) X(LDA, RAM, BEQ, BRANCH) X(LDA, RAM, BMI, BRANCH)                      \
    X(LDA, RAM, BNE, BRANCH) X(LDA, RAM, CMP, RAM) X(LDA, RAM, EOR, RAM) X(LDA, RAM, EOR, VALUE)   \
    X(LDA, RAM, JMP, JUMP) X(LDA, RAM, NOP, NONE) X(LDA, RAM, STA, LEVEL)                          \
    X(LDA, RAM_ABY, STA, LEVEL) X(LDA, RAM_X, AND, VALUE) X(LDA, RAM_X, BEQ, BRANCH)               \
    X(LDA, RAM_X, LDY, RAM_X) X(LDA, RAM_X, STA, LEVEL) X(LDA, RAM_X, STA, RAM)                    \
    X(LDA, RIOT, BNE, BRANCH) X(LDA, ROM_X, STA, LEVEL) X(LDA, ROM_X, STA, PLAYER0)                \
    X(LDA, ROM_X, STA, PLAYER1) X(LDA, ROM_X, STA, RAM) X(LDA, ROM_Y, STA, LEVEL)                  \
    X(LDA, ROM_Y, STA, PLAYER0) X(LDA, ROM_Y, STA, PLAYER1) X(LDA, ROM_Y, STA, RAM)                \
    X(LDA, TIMER_LOOP, BNE, BRANCH) X(LDA, VALUE, BCS, BRANCH) X(LDA, VALUE, BEQ, BRANCH)          \
    X(LDA, VALUE, CPX, VALUE) X(LDA, VALUE, LDY, RAM) X(LDA, VALUE, STA, LEVEL)                    \
    X(LDA, VALUE, STA, PLAYER0) X(LDA, VALUE, STA, PLAYER1) X(LDA, VALUE, STA, RAM)                \
    X(LDA, VALUE, STA, RAM_X) X(LDA, VALUE, STA, RIOT) X(LDA, VALUE, STA, STROBE)                  \
    X(LDX, EXTRA, STX, LEVEL) X(LDX, RAM, BEQ, BRANCH) X(LDX, RAM, LDA, RAM)                       \
    X(LDX, RAM, LDA, ROM_X) X(LDX, RAM, LDA, TIA_X) X(LDX, RAM, STA, TIA_X)                        \
    X(LDX, RAM, STX, LEVEL) X(LDX, RAM, TYA, NONE) X(LDX, VALUE, JSR, JUMP)                        \
    X(LDX, VALUE, LDA, POINTER_X) X(LDX, VALUE, LDY, VALUE) X(LDX, VALUE, STX, LEVEL)              \
    X(LDX, VALUE, STX, TIA_ABS) X(LDX, VALUE, TXS, NONE) X(LDY, RAM, BEQ, BRANCH)                  \
    X(LDY, RAM, LDA, POINTER) X(LDY, RAM, LDA, RAM) X(LDY, RAM, LDA, ROM_Y)                        \
    X(LDY, RAM, LDX, ROM_Y) X(LDY, RAM, STY, LEVEL) X(LDY, RAM_X, LDA, ROM_Y)                      \
    X(LDY, VALUE, BEQ, BRANCH) X(LDY, VALUE, STA, WAIT) X(LDY, VALUE, STY, LEVEL)                  \
    X(LSR, NONE, ADC, RAM) X(LSR, NONE, BCC, BRANCH) X(LSR, NONE, BCS, BRANCH)                     \
    X(LSR, NONE, LSR, NONE) X(LSR, NONE, TAY, NONE) X(NOP, NONE, JMP, JUMP) X(NOP, NONE, LDA, RAM) \
    X(NOP, NONE, NOP, NONE) X(PHA, STACK, PLA, STACK) X(PLA, STACK, PLA, STACK)                    \
    X(PLA, STACK, STA, LEVEL) X(ROL, NONE, ROL, NONE) X(SEC, NONE, SBC, RAM)                       \
    X(SEC, NONE, SBC, VALUE) X(STA, CLEAR, BCC, BRANCH) X(STA, CLEAR, STA, LEVEL)                  \
    X(STA, LEVEL, LDA, RAM) X(STA, LEVEL, STA, LEVEL) X(STA, LEVEL, STY, LEVEL)                    \
    X(STA, PLAYER0, LDA, RAM) X(STA, PLAYER0, LDX, RAM) X(STA, PLAYER0, STA, WAIT)                 \
    X(STA, PLAYER1, INY, NONE) X(STA, PLAYER1, LDA, RAM) X(STA, PLAYER1, STX, LEVEL)               \
    X(STA, PLAYER1, STX, PLAYER0) X(STA, RAM, BNE, BRANCH) X(STA, RAM, LDA, RAM)                   \
    X(STA, RAM, STA, LEVEL) X(STA, RAM, STA, RAM) X(STA, RAM, STA, STROBE)                         \
    X(STA, RAM_X, DEX, NONE) X(STA, RAM_X, LDA, RAM) X(STA, STROBE, STA, LEVEL)                    \
    X(STA, STROBE, STA, STROBE) X(STA, TIA_ABS, STA, STROBE) X(STA, WAIT, BCC, BRANCH)             \
    X(STA, WAIT, BNE, BRANCH) X(STA, WAIT, BPL, BRANCH) X(STA, WAIT, DEY, NONE)                    \
    X(STA, WAIT, LDA, RAM) X(STA, WAIT, LDA, RAM_X) X(STA, WAIT, STA, LEVEL)                       \
    X(STA, WAIT, STA, PLAYER0) X(STA, WAIT, STA, PLAYER1) X(STA, WAIT, STA, STROBE)                \
    X(STA, WAIT, STA, TIA_X) X(STA, WAIT, STY, LEVEL) X(STX, LEVEL, STX, LEVEL)                    \
    X(STX, PLAYER0, STA, PLAYER1) X(STY, LEVEL, STY, LEVEL) X(STY, PLAYER1, STY, PLAYER0)          \
    X(STY, RAM, LDY, RAM) X(TAX, NONE, LDA, ROM_X) X(TAY, NONE, LDA, RAM) X(TAY, NONE, LDA, ROM_Y) \
    X(TXA, NONE, INX, NONE) X(TXA, NONE, SBC, RAM) X(TXA, NONE, TAY, NONE) X(TYA, NONE, LDX, RAM)  \
    X(TYA, NONE, SBC, RAM)
#define TRIPLES(X)                                                                                 \
    X(ASL, NONE, ASL, NONE, ASL, NONE) X(DEX, NONE, DEY, NONE, BPL, BRANCH)                        \
    X(INC, RAM, LDA, RIOT, BNE, BRANCH) X(INY, NONE, CPY, VALUE, BNE, BRANCH)                      \
    X(INY, NONE, LDA, RAM_X, STA, LEVEL) X(INY, NONE, SBC, VALUE, BCS, BRANCH)                     \
    X(LDA, POINTER, STA, LEVEL, STA, LEVEL) X(LDA, POINTER, TAX, NONE, LDA, POINTER)               \
    X(LDA, RAM, AND, VALUE, BNE, BRANCH) X(LDA, RAM, CMP, VALUE, BNE, BRANCH)                      \
    X(LDA, RAM, SEC, NONE, SBC, RAM) X(LDA, RAM, STA, LEVEL, LDX, RAM)                             \
    X(LDA, VALUE, DEC, RAM, BNE, BRANCH) X(LDA, VALUE, STA, LEVEL, STA, LEVEL)                     \
    X(LDA, VALUE, STA, PLAYER0, STA, PLAYER1) X(LDY, RAM, DEY, NONE, BPL, BRANCH)                  \
    X(NOP, NONE, NOP, NONE, NOP, NONE) X(SEC, NONE, LDA, RAM, SBC, RAM)                            \
    X(STA, LEVEL, LDA, RAM, STA, LEVEL) X(STA, PLAYER0, LDA, POINTER, STA, PLAYER1)                \
    X(STA, RAM_X, DEX, NONE, BPL, BRANCH) X(STA, WAIT, LDA, POINTER, STA, PLAYER0)                 \
    X(STA, WAIT, LDA, RAM, STA, LEVEL) X(STA, WAIT, STA, STROBE, STA, LEVEL)                       \
    X(STA, WAIT, STA, STROBE, STA, PLAYER1) X(TXA, NONE, SEC, NONE, SBC, RAM)
#define QUADS(X)                                                                                   \
    X(ASL, NONE, ASL, NONE, ASL, NONE, ASL, NONE) X(CPX, RAM, PHP, STACK, CPX, RAM, PHP, STACK)    \
    X(LDA, POINTER, STA, LEVEL, LDA, POINTER, STA, LEVEL)                                          \
    X(LDA, POINTER, STA, PLAYER0, LDA, POINTER, STA, PLAYER1)                                      \
    X(LDA, POINTER, STA, PLAYER1, LDA, POINTER, STA, PLAYER0)                                      \
    X(LDA, RAM, STA, LEVEL, LDA, RAM, STA, LEVEL)                                                  \
    X(LDA, RAM_ABS, STA, LEVEL, LDA, RAM_ABS, STA, LEVEL)                                          \
    X(LDA, RAM_X, STA, LEVEL, LDA, RAM_X, STA, LEVEL)                                              \
    X(LDA, ROM_X, STA, LEVEL, LDA, ROM_X, STA, LEVEL)                                              \
    X(LDA, ROM_Y, STA, LEVEL, LDA, ROM_Y, STA, LEVEL)                                              \
    X(LSR, NONE, LSR, NONE, LSR, NONE, LSR, NONE)                                                  \
    X(STA, PLAYER1, STX, PLAYER0, STY, PLAYER1, STA, PLAYER0)
// clang-format on

#endif
