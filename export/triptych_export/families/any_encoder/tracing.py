"""transformers' model -> an fp32 ONNX graph, checked against it at other shapes too."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import onnxscript.optimizer
import torch

from triptych_backend.engine.encoding import padded
from triptych_backend.runtime.onnx.graph import open_session
from triptych_contract.runtimes import RuntimeSpec
from triptych_export.families.any_encoder.opening import TextEncoder
from triptych_export.families.any_encoder.probing import per_item, same
from triptych_export.families.base import Untraceable
from triptych_export.progress import say


def trace_encoder(encoder: TextEncoder, runtime: RuntimeSpec, path: Path) -> None:
    module = encoder.module
    spec = encoder.spec
    if not (spec.batches and spec.has_states):
        raise Untraceable("it takes one text at a time, or does not keep a state for each token")
    say("Tracing the model to ONNX")
    batches = encoder.probe.batches(spec)
    example = tuple(map(torch.tensor, padded(batches[0][:3], spec).values()))
    try:
        with _quiet():
            program = torch.onnx.export(
                module,
                example,
                input_names=spec.inputs,
                output_names=module.outputs,
                opset_version=runtime.onnx_opset,
                dynamic_shapes=(tuple({0: "lines", 1: "columns"} for _ in example),),
                optimize=False,
                verbose=False,
            )
            assert program
            # The exporter's pass also fuses rotary positions, in a form that fails on batches.
            onnxscript.optimizer.optimize_ir(program.model)
        program.save(path, external_data=True)
        del program
        traced = open_session(path, threads=None)
        for items in batches:
            found = traced.run(module.outputs, padded(items, spec))
            ours = per_item(list(map(torch.from_numpy, found)), items)
            if not all(map(same, ours, encoder.probe.run(items, spec))):
                raise Untraceable(f"the traced graph is wrong at {len(items[-1].ids)} tokens")
    except (Untraceable, OSError):
        raise
    except Exception as error:  # From the model's own code, the exporter or ONNX Runtime.
        cause = error.__cause__ or error
        raise Untraceable(
            f"{type(cause).__name__}: {str(cause).strip().splitlines()[0]:.300}"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of things that no user can act on, and prints whole graphs as it fails."""
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
