"""`static_exception`, and what Python may do under `static_eval`."""

import pickle

import pytest
from kernel_checks import ir_of, refusal, result_of, underlined

import tilewire as ct


def checked(size):
    if size > 8:
        raise ct.static_exception(KeyError(f"{size} is over {[8]}"))
    return size


def test_it_is_raised_where_the_compiler_reaches_it():
    def at_run_time():
        if ct.bid(0) < 0:
            raise ct.static_exception(ValueError())

    assert result_of(lambda: checked(8)) == 8
    error = refusal(lambda: checked(9), ct.StaticException, "KeyError: '9 is over [8]'")
    assert isinstance(error, ct.TileStaticEvalError)
    assert underlined(error).startswith("ct.static_exception(KeyError")
    refusal(at_run_time, ct.StaticException, "raises ValueError")


def test_on_the_host_they_give_their_argument():
    with pytest.raises(KeyError):
        checked(9)
    assert ct.static_iter(items := [1, 2]) is items


def plain():
    raise ValueError("no")


def bare():
    raise  # noqa: PLE0704


def chained():
    raise ct.static_exception(ValueError()) from None


def not_raised():
    ct.static_exception(ValueError())


def indirect():
    function = ct.static_exception
    function(1)


def no_exception():
    raise ct.static_exception("text")


@pytest.mark.parametrize(
    ("kernel", "kind", "text"),
    [
        (plain, ct.TileSyntaxError, "raise ct.static_exception(...)"),
        (bare, ct.TileSyntaxError, "A plain `raise`"),
        (chained, ct.TileSyntaxError, "`raise ... from`"),
        (not_raised, ct.TileSyntaxError, "can only follow `raise`"),
        (indirect, ct.TileSyntaxError, "by its own name"),
        (no_exception, ct.StaticException, "expected an exception, but got 'text'"),
        (lambda: ct.static_eval(int(ct.missing)), ct.StaticException, "AttributeError"),
        (lambda x: ct.static_eval(x.slice(0, 0, 1)), ct.StaticException, "cannot be called"),
    ],
)
def test_refused(kernel, kind, text):
    refusal(kernel, kind, text)


def test_an_error_shows_the_frames_inside_static_eval():
    def invert(n):
        return 1 // n

    def kernel():
        ct.static_eval(2 + invert(0))

    error = refusal(kernel, ct.StaticException, "static_eval() raised ZeroDivisionError")
    functions = [line.partition(", in ")[2] for line in str(error).splitlines()[1::3]]
    assert functions == ["kernel:", "static_eval():", "invert, under static_eval():"]
    assert error.loc.function == "kernel"
    assert "1 // n" in underlined(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_tiles_are_reshaped_and_multiplied():
    def kernel(x):
        t, one = ct.load(x, 0, 4).astype(ct.float32), ct.load(x, 0, 1)
        square = ct.static_eval(t[:, None] @ t.reshape((1, 4)) + ct.wrapping_add(one.item(), 1))
        ct.static_assert(square.shape == (4, 4))
        ct.store(x, 0, ct.sum(square, 0).astype(ct.int32))

    assert "mma" in ir_of(kernel)
