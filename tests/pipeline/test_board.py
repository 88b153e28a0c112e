from raypath.pipeline.board import WAIT, Board


def test_a_fit_that_keeps_killing_its_worker_is_given_up_and_the_rest_go_on():
    board = Board(together=[], apart=[7, 8], needs={})
    board.blame(7, "a file is missing")
    assert [board.claim(0) for _ in range(4)] == [7, 7, 7, 8]
    assert board.errors() == {7: "a file is missing"}
    board.finish(8)
    assert (board.claim(0), board.claim(None), board.done()) == (None, None, 2)


def test_a_fit_that_advances_between_deaths_is_never_given_up():
    board = Board(together=[7], apart=[], needs={})
    for epoch in range(1, 9):
        assert board.claim(None) == 7
        board.advance(7, epoch / 10)


def test_only_the_fit_that_kills_the_group_fails():
    board = Board(together=[], apart=[0, 1, 2], needs={})
    for _ in range(9):
        running = [fit for rank in range(3) if (fit := board.claim(rank)) is not None]
        if 1 not in running:
            for fit in running:
                board.finish(fit)
    assert (list(board.errors()), board.done()) == ([1], 3)


def test_a_fit_waits_for_those_that_it_builds_on():
    board = Board(together=[], apart=[0, 1], needs={1: [0]})
    assert [board.claim(0), board.claim(1)] == [0, WAIT]
    board.finish(0)
    assert [board.claim(1), board.claim(0)] == [1, None]


def test_a_smaller_group_takes_over_the_fits_of_the_ranks_that_are_gone():
    board = Board(together=[], apart=[0, 1, 2], needs={})
    assert [board.claim(rank) for rank in (0, 1)] == [0, 1]
    board.regroup(1)
    done = []
    while (fit := board.claim(0)) is not None:
        board.finish(fit)
        done.append(fit)
    assert done == [0, 1, 2]
