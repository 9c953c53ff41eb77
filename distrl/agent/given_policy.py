"""Finds the checkpoint behind what a user passes as a policy."""

import os
from typing import Any

from distrl.agent.multi_policy import MultiPolicy
from distrl.agent.policy import Policy, load_checkpoint
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import InputError


def checkpoint_of(policy: Any, name: str | int | os.PathLike[str], is_stored: bool) -> Checkpoint:
    """`policy` is a loaded policy, a run, or the path of a run or of a checkpoint.

    If something of it `is_stored` in a file, its config must name a loaded policy's edited connectors.
    """
    if getattr(policy, "is_running", False) and name == "latest":  # its newest file may be minutes old
        policy = policy.policy()
    if isinstance(policy, Policy | MultiPolicy):
        if name != "latest":
            raise InputError(
                "A loaded policy has no other checkpoint. Pass the run, or leave out checkpoint."
            )
        return (
            policy._as_checkpoint() if is_stored or isinstance(policy, MultiPolicy) else policy._with_edits()
        )
    if not isinstance(policy, str | os.PathLike):  # a run stands for its directory
        raise InputError(
            f"policy is {policy!r:.80}, but should be a loaded policy, a run or a run's directory."
        )
    return load_checkpoint(policy, name)
