"""What a suite's set-up makes with the library under test is an input, but that library's private layout is not."""

from types import SimpleNamespace

from runner.worker.description import Call, Describer


def test_a_long_list_of_objects_differs_by_their_public_attributes_only():
    def described(public, private):
        objects = [SimpleNamespace(text=public, _key=private) for _ in range(100)]
        return Describer(Call(len, [objects]), None).finish([])

    assert described("1.0", (1, 0)) == described("1.0", (0, 1, 0)) != described("2.0", (1, 0))
