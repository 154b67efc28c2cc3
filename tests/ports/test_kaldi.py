import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import jaxops
from jaxops.ports import _views, kaldi
from jaxops.ports.kaldi import Pattern
from tests.support import check_transformation

SIZE = 128
SHAPES = mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=1, max_side=3)
FORMS = [
    ("scalar_plus_eq_scalar", Pattern(3, (), ()), Pattern(5, (1, 1), (0, 7))),
    ("stvector_plus_eq_stvector", Pattern(0, (20,), (2,)), Pattern(1, (20,), (2,))),
    ("stvector_plus_eq_stvector", Pattern(9, (4,), (-3,)), Pattern(50, (4,), (-1,))),
    ("stvector_plus_eq_stvector", Pattern(0, (2, 3), (1, 2)), Pattern(9, (2, 3), (2, 4))),
    ("stvector_plus_eq_stvector", Pattern(0, (4,), (30,)), Pattern(1, (4,), (1,))),
    ("stvector_plus_eq_scalar", Pattern(5, (2, 3), (-3, 1)), Pattern(40, (), ())),
    ("plus_eq_ref", Pattern(0, (4,), (1,)), Pattern(9, (4,), (-1,))),
    ("plus_eq_ref", Pattern(0, (), ()), Pattern(1, (2, 3), (3, 1))),
    ("plus_eq_ref", Pattern(0, (2, 3), (3, 1)), Pattern(9, (2, 3), (1, 2))),
]


def addresses(view):
    steps = zip(np.indices(view.shape), view.strides, strict=True)
    return np.asarray(view.offset + sum(i * stride for i, stride in steps))


def loop(buffer, source_buffer, written, read):
    result = buffer.copy()
    for i, j in np.broadcast(written, read):
        result[i] += source_buffer[j]
    return result


@st.composite
def views(draw):
    """Draws two views that lie inside a buffer, near each other."""
    result = []
    for shape in draw(SHAPES).input_shapes:
        strides = [draw(st.integers(-7, 7)) for _ in shape]
        result.append(Pattern(draw(st.integers(42, 60)), shape, strides))
    return result


@settings(max_examples=30)
@given(SHAPES)
def test_plus_eq_agrees_with_a_loop(shapes):
    i, j = (np.arange(np.prod(s, dtype=int)).reshape(s) for s in shapes.input_shapes)
    a, b = i * 1000, j**2 + 1
    np.testing.assert_array_equal(
        jaxops.plus_eq(a, b), loop(a.ravel(), b.ravel(), i, j).reshape(a.shape)
    )


@settings(max_examples=60)
@given(views(), st.booleans())
def test_plus_eq_strided_agrees_with_a_loop(views, separate):
    written, read = map(addresses, views)
    assume(np.unique(written).size == written.size)
    separate |= np.isin(read, written).any()
    buffer = np.arange(SIZE) ** 2
    other = buffer[::-1] * 3 if separate else None
    actual = kaldi.plus_eq_strided(buffer, *views, source_buffer=other)
    np.testing.assert_array_equal(
        actual, loop(buffer, other if separate else buffer, written, read)
    )


@settings(max_examples=300)
@given(views())
def test_overlap_is_exact(views):
    written, read = map(addresses, views)
    trace = functools.partial(jax.eval_shape, kaldi.plus_eq_strided, np.zeros(SIZE), *views)
    if np.unique(written).size < written.size or np.isin(read, written).any():
        with pytest.raises(ValueError, match="overlap"):
            trace()
    else:
        assert trace().shape == (SIZE,)


@pytest.mark.parametrize(("form", "target", "source"), FORMS)
def test_forms(form, target, source):
    buffer = np.arange(SIZE, dtype=np.float32)
    expected = loop(buffer, buffer, addresses(target), addresses(source))
    (choice,) = jaxops.explain(kaldi.plus_eq_strided, buffer, target, source)
    assert choice.implementation == form
    for name in {form, "plus_eq_ref"}:
        np.testing.assert_array_equal(jaxops.get_kernel(name)(buffer, target, source), expected)
    if form != "plus_eq_ref":
        assert "gather" not in str(jax.make_jaxpr(kaldi.plus_eq_strided)(buffer, target, source))


def test_a_form_says_why_it_cannot():
    arguments = np.zeros(SIZE), *FORMS[1][1:]
    with pytest.raises(ValueError, match=r"needs two scalars, .* shape \(20,\)"):
        kaldi.scalar_plus_eq_scalar(*arguments)
    (choice,) = jaxops.explain(kaldi.plus_eq_strided, *arguments)
    assert list(choice.passed_over) == ["scalar_plus_eq_scalar"]
    with jaxops.use_implementation("reference"):
        assert jaxops.explain(kaldi.plus_eq_strided, *arguments)[0].implementation == "plus_eq_ref"


@pytest.mark.parametrize(("form", "target", "source"), FORMS)
def test_a_donated_buffer_is_updated_in_place(form, target, source):
    buffer = jnp.zeros(2**18)
    update = jax.jit(kaldi.plus_eq_strided, donate_argnums=0)
    compiled = update.lower(buffer, target, source).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == buffer.nbytes
    assert memory.temp_size_in_bytes < buffer.nbytes / 100
    address = buffer.unsafe_buffer_pointer()
    assert compiled(buffer, target, source).unsafe_buffer_pointer() == address


def test_elements_outside_the_target_keep_their_bits():
    buffer = np.array([1, -0.0, 2, 1e-42, 3, 10], np.float32)
    result = kaldi.plus_eq_strided(buffer, Pattern(0, [3], [2]), Pattern(5, [], []))
    assert np.asarray(result).tobytes() == np.float32([11, -0.0, 12, 1e-42, 13, 10]).tobytes()


def test_more_than_six_axes():
    target = Pattern(0, [2] * 7, [2**k for k in range(7)])
    source = Pattern(0, [2] * 7, target.strides[::-1])
    buffer = np.arange(SIZE)
    expected = loop(buffer, buffer, addresses(target), addresses(source))
    assert (kaldi.plus_eq_strided(buffer, target, source, source_buffer=buffer) == expected).all()


def test_empty_axes():
    buffer = np.ones(3)
    assert kaldi.plus_eq_strided(buffer, Pattern(0, [1], [0]), Pattern(9, [0], [1])).sum() == 3
    assert jaxops.plus_eq(np.ones((2, 1)), np.ones(0)).tolist() == [[1], [1]]


def test_half_precision_sums_in_float32():
    a, b = jnp.full(1, -6e4, jnp.float16), jnp.full(2, 6e4, jnp.float16)
    strided = kaldi.plus_eq_strided(a, Pattern(0, [], []), Pattern(0, [2], [1]), source_buffer=b)
    for result in (jaxops.plus_eq(a, b), strided):
        assert (result.dtype, result.item()) == (jnp.float16, 6e4)


@pytest.mark.parametrize("name", ["vmap", "grad", "jvp"])
def test_transformations(rng, name):
    def ours(buffer, b):
        updated = [kaldi.plus_eq_strided(buffer, *views) for _, *views in FORMS]
        return updated, jaxops.plus_eq(buffer[:, None], b)

    def oracle(buffer, b):
        pairs = [np.broadcast_arrays(*map(addresses, views)) for _, *views in FORMS]
        return [buffer.at[i].add(buffer[j]) for i, j in pairs], buffer[:, None] + b.sum()

    inputs = (rng.normal(size=s).astype(np.float32) for s in (SIZE, (1, 4)))
    check_transformation(name, ours, oracle, *inputs)


_X, _ONE = np.zeros(4, np.float32), Pattern(0, (), ())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxops.plus_eq(_X, _X[:3]), ValueError, "must have shapes that broadcast"),
        (lambda: jaxops.plus_eq(_X, _X.astype(np.float16)), TypeError, "b must have the type of a"),
        (lambda: jaxops.plus_eq([1], 0.5), TypeError, "b must have the type of a"),
        (lambda: kaldi.plus_eq_strided(_X, _ONE, Pattern(1, [4], [1])), ValueError, "outside"),
        (lambda: kaldi.plus_eq_strided(_X, Pattern(1, [3], [-1]), _ONE), ValueError, "outside"),
        (lambda: kaldi.plus_eq_strided(_X[None], _ONE, _ONE), ValueError, "must be flat"),
        (lambda: kaldi.plus_eq_strided(_X, (0, (), ()), _ONE), TypeError, "must be a Pattern"),
        (lambda: Pattern(0, (2, 2), (1,)), ValueError, "a stride for each axis"),
        (lambda: Pattern(0.5, (), ()), TypeError, "offset must be an integer"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_marking_addresses_agrees_with_listing_them(rng):
    def addresses(view):
        return set(view.offset + np.array(list(np.ndindex(*view.shape))) @ view.strides)

    answers = set()
    for _ in range(200):
        a, b = (
            kaldi.Pattern(999 + rng.integers(50), rng.integers(1, 6, 3), rng.integers(-60, 60, 3))
            for _ in "ab"
        )
        answers.add(answer := _views._marks_overlap(a, b))
        assert answer == bool(addresses(a) & addresses(b))
    assert answers == {False, True}


@pytest.mark.parametrize("scale", [1, 41])
def test_a_hard_overlap_is_answered_or_refused_without_a_long_search(scale):
    # The example of a slow search in the documentation of `numpy.shares_memory`.
    target = kaldi.Pattern(0, (1049,) * 3, [n * scale for n in (36674, 61119, 85569)])
    source = kaldi.Pattern(
        64023025 * scale, (1049, 1049, 1), [n * scale for n in (12223, 12224, 1)]
    )
    if scale == 1:
        assert not _views.overlap(target, source)
        assert _views.overlap(target, kaldi.Pattern(36674, source.shape, source.strides))
        return
    with pytest.raises(ValueError, match=r"cannot tell in good time.*source_buffer"):
        _views.overlap(target, source)
