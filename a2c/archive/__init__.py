"""An archive of the states and the winning trajectories that a run has found.

Episodes start from the states, as in Go-Explore, and the policy imitates the trajectories.

    runner.py      In each environment: starts episodes from saved states, and reports each step.
    states.py      Turns an environment's state into bytes and back.
    archive.py     In the trainer: turns those reports into trajectories, and saves them.
    level.py       Decides which trajectories of one level to keep, and where episodes start.
    imitation.py   The self-imitation loss.
    schedule.py    Its learning rate, and the snapshot that is the agent of a game with stages.

These terms are used throughout:

    true start   Where the environment's own `reset` begins, as opposed to a saved state.
    level        A value of `info["level"]`. Each level is archived separately.
    stage        A part of a long game, counted by `info["stages_cleared"]`.
    cell         Go-Explore's group of similar states, named by the environment's `cell()`.
    frontier     The cells that the search starts from, each with the best trajectory to it.
    success      A trajectory that wins its level. Until there is one, a trajectory that clears
                 as many stages as any other has.
    memorising   Imitating only one success of each level (--imitated-successes 1), so that the
                 policy learns to repeat it action for action.
    conflict     A step that takes another action than an earlier step of its trajectory took on
                 the same frame stack. A policy cannot memorise both actions.
"""
