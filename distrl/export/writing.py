"""Converts a checkpoint's policy, checks the result against the loaded policy, and writes it."""

import json
import logging
from pathlib import Path

import onnx

from distrl.agent.policy import Policy
from distrl.checkpoint.atomic import write_atomically
from distrl.checkpoint.file import Checkpoint
from distrl.core.entries import split
from distrl.core.errors import InputError
from distrl.core.printing import printable
from distrl.export import conversion
from distrl.export.check import ActionCheck
from distrl.export.interface import FORMAT_VERSION, Interface
from distrl.export.step import ExportedStep

log = logging.getLogger(__name__)

MAX_WEIGHT_BYTES = 2_000_000_000  # one ONNX file holds 2 GiB


def export(checkpoint: Checkpoint, path: Path) -> Interface:
    policy = Policy(checkpoint, stochastic=False, seed=None)  # first, since it finds a damaged checkpoint
    step = ExportedStep(checkpoint)
    if (size := sum(tensor.nbytes for tensor in step.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"The policy has {size / 1e9:.1f} GB of weights, and one ONNX file holds "
            f"{MAX_WEIGHT_BYTES / 1e9:.0f} GB. Act with distrl.load_policy, or train a smaller network."
        )
    model = _checked_model(step, checkpoint, ActionCheck(policy, checkpoint, step.interface))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, model)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    if note := _wrappers_note(checkpoint):
        log.warning("%s", note)
    return step.interface


def _wrappers_note(checkpoint: Checkpoint) -> str:
    if not (names := ", ".join(printable(split(one)[0]) for one in checkpoint.config.wrappers)):
        return ""
    return f"The run's wrappers are not in the file, so it acts in the environment wrapped by: {names}."


def _checked_model(step: ExportedStep, checkpoint: Checkpoint, check: ActionCheck) -> bytes:
    for convert in (conversion.batched, conversion.row_by_row):
        try:
            model = _with_metadata(convert(step), step.interface, checkpoint)
            differing = check.differing(model)
        except InputError:
            raise
        except Exception as error:  # torch and ONNX Runtime raise many kinds, with no common base
            cause = conversion.root_cause(error)
            problem = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:300]}"
            continue
        if differing is None:
            if convert is conversion.row_by_row:
                log.warning(
                    "Your code depends on the batch size, so the file computes its rows one by one. For "
                    "large batches it is quicker with x.shape[0] in place of len(x)."
                )
            return model
        problem = f"the file's '{differing}' differs from load_policy's on sampled observations"
    raise InputError(f"Nothing was written: {problem.rstrip('.')}. {_advice(step, checkpoint)}")


def _with_metadata(model: onnx.ModelProto, interface: Interface, checkpoint: Checkpoint) -> bytes:
    config = checkpoint.config
    about = {"env": config.env, "algorithm": config.algorithm, "env_steps": checkpoint.progress.env_steps}
    model.producer_name, model.producer_version = "distrl", ""
    model.doc_string = (
        "One step of a policy, for a batch of episodes. Give zeros for each state/NAME at an episode's "
        f"start, and after that the last step's next_state/NAME. {_wrappers_note(checkpoint)}"
    ).rstrip()
    description = json.dumps({"format": FORMAT_VERSION, **about, **interface.description()})
    onnx.helper.set_model_props(model, {"distrl": description})
    return bytes(model.SerializeToString())


def _advice(step: ExportedStep, checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    suspects = [f"the connector '{name}'" for name in step.users_connectors]
    suspects += [f"the encoder '{config.network.encoder}'"] if config.network.has_own_encoder else []
    suspects += [f"the algorithm '{config.algorithm}'"] if ":" in config.algorithm else []
    if not suspects:
        return "This is a fault in distrl, or in how it uses these versions of torch and onnxruntime."
    return (
        f"Look at {' and '.join(suspects)}: what is exported must compute what acting does, with torch "
        f"operations that ONNX opset {conversion.OPSET} has."
    )
