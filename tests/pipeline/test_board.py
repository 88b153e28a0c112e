from raypath.pipeline.board import Board


def test_a_fit_that_keeps_killing_its_worker_is_given_up_and_the_rest_go_on():
    board = Board(together=[], apart=[7, 8])
    assert [board.claim(0) for _ in range(4)] == [7, 7, 7, 8]
    assert list(board.errors()) == [7]
    board.finish(8)
    assert (board.claim(0), board.claim(None), board.done()) == (None, None, 2)
