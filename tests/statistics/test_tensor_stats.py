import math
import statistics

import numpy as np
import pytest

from bitparity import reference as ref


def stats_of(*feeds):
    stats = ref.TensorStats()
    for feed in feeds:
        stats.update(np.asarray(feed, np.float32))
    return stats.result()


def test_worked_values():
    assert stats_of([-4, 0, 0.5], [1.5]) == pytest.approx(
        {
            "min": -4,
            "max": 1.5,
            "mean": -0.5,
            "std": math.sqrt(17.5 / 3),
            "l1_norm": 6,
            "l2_norm": math.sqrt(18.5),
            "cur_amax": 4,
            "dynamic_range": 3,
        },
        rel=1e-15,
    )


@pytest.mark.parametrize("feeds", [([1, 2, 3, 4],), ([1, 2], [3, 4]), ([0, 2], [], [1], [3])])
def test_std_is_pooled_whatever_the_means(feeds):
    assert np.float32(stats_of(*feeds)["std"]) == np.float32(1.2909944)


def test_feeds_equal_their_concatenation_under_a_large_mean():
    generator = np.random.default_rng(0)
    feeds = [np.float32(1e6 + shift + generator.normal(size=n)) for shift, n in enumerate((1, 900))]
    whole = np.concatenate(feeds)
    assert stats_of(*feeds) == pytest.approx(stats_of(whole), rel=1e-10)
    assert stats_of(*feeds)["std"] == pytest.approx(statistics.stdev(whole.tolist()), rel=1e-10)


def test_an_all_zero_feed_leaves_the_dynamic_range_alone():
    assert stats_of([0, 0], [1, 8])["dynamic_range"] == 3
    assert stats_of([0, -0.0])["dynamic_range"] == 0


@pytest.mark.parametrize("feeds", [([math.nan], [1, 2]), ([1, 2], [3, math.nan])])
def test_nan_reaches_every_statistic(feeds):
    assert all(map(math.isnan, stats_of(*feeds).values()))


def test_the_two_underflows_the_overflows_and_the_error():
    # An amax of 500 gives the floor rule a scale of 1, under which 2**-10 is a tie with zero.
    x = np.float32([500, 0, -0.0, 2.0**-10, -(2.0**-10), -(2.0**-11), *[1] * 26])
    stats = ref.TensorStats()
    stats.update(x, ref.quantize(x, "mxfp8_e4m3.floor"))
    assert {name: value * 32 for name, value in list(stats.result().items())[8:]} == {
        "underflows%": 200,
        "nonzero_underflows%": 300,
        "overflows%": 100,
        "mse": 52**2 + 2 * 2.0**-20 + 2.0**-22,
    }


@pytest.mark.parametrize("recipe", ["q4_0.gguf", "nf4.bnb", "mxint8.floor", "nvfp4.te"])
def test_a_zero_is_found_in_any_kind_of_element(recipe):
    x = np.float32([[4, 0, 1e-6, -1e-6] + [3] * 60])
    stats = ref.TensorStats()
    stats.update(x, ref.quantize(x, recipe))
    assert stats.result()["nonzero_underflows%"] == 100 * 2 / 64


def test_codes_of_another_tensor_are_refused():
    with pytest.raises(ref.InputError, match=r"x has shape \(64,\), but its codes"):
        ref.TensorStats().update(np.ones(64), ref.quantize(np.ones(32), "mxfp4.floor"))
