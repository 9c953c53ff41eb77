import pytest

from distrl.core.printing import significant


def test_a_figure_keeps_four_digits_at_every_scale():
    for power in range(-12, 13):
        for value in (1.23456 * 10.0**power, -9.99996 * 10.0**power):
            text = significant(value)
            assert float(text.replace(",", "")) == pytest.approx(value, rel=5e-4, abs=0)
            assert len(text) <= 12


@pytest.mark.parametrize(
    ("value", "like", "text"),
    [
        (-3.5, None, "-3.500"),
        (499.96, None, "500.0"),
        (12345.6, None, "12,346"),
        (-3.5e-9, None, "-3.500e-9"),
        (-0.0, None, "0"),
        (float("nan"), None, "nan"),
        (2.345, 475.0, "2.3"),
        (0.0234, 475.0, "0.023"),
        (120.26, 0.5, "120.3"),
    ],
)
def test_figures_read_as_people_write_them(value, like, text):
    assert significant(value, like=like) == text
