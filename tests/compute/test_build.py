"""Building the kernels, and going on without them."""

import shutil

import psutil
import pytest
import torch
from commands import wait_until

from distrl.compute.cpu.build import kernel_build
from distrl.compute.step import CompiledStep


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTRL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def counter(mode):
    step = CompiledStep(lambda total, x: total.add_(x), [torch.zeros(())], mode)
    assert [step(torch.tensor(x)).item() for x in (1.0, 2.0)] == [1, 3]
    return step


def test_steps_go_on_during_the_build_and_any_later_step_finds_it(cache, monkeypatch, needs_compiler):
    step, totals = counter("auto"), []
    assert step.form == "traced"

    def has_turned_native():
        totals.append(step(torch.tensor(1.0)).item())
        return step.form == "native"

    wait_until(has_turned_native, 120)
    assert totals == list(range(4, 4 + len(totals)))
    assert not list(cache.glob("building-*"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("DISTRL_CACHE", str(shutil.copytree(cache, cache.with_name("copy"))))
    other = CompiledStep(lambda x: x.exp(), [torch.ones(3)], "auto")
    other()
    assert other.form == "native"


def test_closing_a_step_ends_the_compiler_and_leaves_nothing_half_built(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo $$ > $$ && mv $$ pid && exec sleep 600'")
    step = counter("auto")
    wait_until((tmp_path / "pid").exists, 60)
    compiler = psutil.Process(int((tmp_path / "pid").read_text()))
    step.close()
    wait_until(lambda: not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE, 60)
    assert [path.suffix for path in cache.iterdir()] == [".log"]


@pytest.mark.parametrize(
    ("trouble", "notice"),
    [
        ("none", "no C++ compiler"),
        ("false", "the build failed"),
        ("file", "cannot be written"),
        ("junk", "does not load"),
    ],
)
def test_without_the_kernels_steps_stay_traced_with_one_line_of_notice(
    cache, monkeypatch, caplog, trouble, notice
):
    monkeypatch.setenv("CXX", "no-such-compiler" if trouble == "none" else "false")
    if trouble == "file":
        cache.touch()
    if trouble == "junk":
        cache.mkdir()
        kernel_build().library.write_text("junk")
    assert [counter("native").form for _ in range(2)] == ["traced"] * 2
    assert [notice in message for message in caplog.messages] == [True]


def test_tensors_that_the_kernels_cannot_describe_keep_a_step_traced(kernels):
    step = CompiledStep(lambda x: torch.fft.fft(x).conj().imag, [x := torch.arange(4.0)], "native")
    step()
    torch.testing.assert_close(step(), -torch.fft.fft(x).imag)
    assert step.form == "traced"
