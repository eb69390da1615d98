"""Specialises one rigid-body pipeline to a model, as C in which each vector lane is an env.

The pipeline is ordinary arithmetic on `Scalar`s. Run on a model's constants and on symbols for the
state, it leaves a list of the operations that remain. In reading order:

    extract       MuJoCo's compiled model -> a description, kept in ../models
    model, tree   the description; its bodies welded into links
    kinematics    positions -> link frames and joint axes
    dynamics      inertia, bias forces, actuators, springs, damping and fluid drag
    constraints   what makes a constraint soft; joint limits
    collisions    which geoms can touch; contacts with the floor and between bodies
    articulated   forces -> accelerations
    integration   how velocities move positions
    readings      what tasks observe
    pipeline      the stages, joined

`symbols`, `algebra` and `program` are the arithmetic and the C writer. What loops or branches is
written by hand, in ../physics.
"""
