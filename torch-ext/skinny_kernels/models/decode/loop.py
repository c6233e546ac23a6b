"""The greedy and sampling loop of `generate`, with each step replayed from a graph."""

from typing import Any

import torch

from .. import hf
from . import caches
from .chooser import Chooser
from .room import Stretch
from .session import Session


def generate(session: Session, chooser: Chooser, arguments: dict[str, Any]) -> Any:
    model, way, kept = session.model, session.way, session.kept

    def call(inputs: dict[str, Any]) -> Any:
        return way.call(inputs, kept, chooser.steps_left - 1)

    pad = hf.pad_token(session.config) if len(chooser.sequences) > 1 else None
    pad_token = 0 if pad is None else int(pad)
    with session.answering(caches.cache_of(arguments)[1], call):
        outputs = hf.prefill(model, chooser.sequences, session.config, arguments)
    session.admit_hooks()
    mask = arguments.get(session.names.mask, chooser.sequences)
    length = max(chooser.sequences.shape[1], 0 if mask is None else mask.shape[-1])
    # A step that nobody needs must not index past a table, of positions or of tokens.
    runs_ahead = length + chooser.steps_left <= way.safe_length and 0 <= pad_token < outputs.logits.shape[-1]
    with hf.decoding(model):
        while True:
            arguments = hf.advance(model, outputs, arguments)
            chooser.add(outputs.logits[:, -1], kept)
            del outputs
            # A streamer gets its token before a capture. Otherwise the capture may overlap the GPU's work.
            while chooser.steps_left and ((runs_ahead and chooser.streamer is None) or not chooser.finished()):
                inputs = model.prepare_inputs_for_generation(chooser.sequences, next_sequence_length=1, **arguments)
                if session.is_watched:
                    kept.empty()  # or a window would slide over keys that the caller holds
                stretch = None if session.may_have_hooks() else way.stretch(inputs, kept, chooser.steps_left)
                if stretch is None or not _is_steady(session, chooser, arguments, inputs, stretch.steps - 1):
                    break
                if (count := _replay(session, chooser, stretch, runs_ahead)) and chooser.steps_left:
                    arguments = hf.advance(model, {}, arguments, count)
                del stretch  # or its room would keep the cache's old buffers while the next room is filled
            if chooser.finished():
                break
            with session.answering(caches.cache_of(inputs)[1], call):
                outputs = model(**inputs, return_dict=True)

    if chooser.streamer is not None:
        chooser.streamer.end()
    cache = session.hand_back(caches.cache_of(arguments)[1], keep=not session.is_watched)
    if not session.config.return_dict_in_generate:
        return chooser.sequences
    return _output(model)(
        sequences=chooser.sequences, scores=chooser.scores, logits=chooser.logits, **{session.cache_field: cache}
    )


def _output(model: Any) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

    return GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput


def _is_steady(session: Session, chooser: Chooser, arguments: Any, inputs: dict[str, Any], count: int) -> bool:
    """Whether the model would prepare the step that is `count` after `inputs` as a replay does."""
    if not count or hf.prepares_as_usual(model := session.model):
        return True
    longer = torch.cat((chooser.sequences, chooser.sequences[:, -1:].expand(-1, count)), 1)
    try:
        later = hf.advance(model, {}, dict(arguments), count)
    except (AttributeError, KeyError):  # it needs a step's outputs
        return False
    return session.follows(inputs, model.prepare_inputs_for_generation(longer, next_sequence_length=1, **later), count)


def _replay(session: Session, chooser: Chooser, stretch: Stretch, runs_ahead: bool) -> int:
    """Add up to `stretch.steps` tokens, and return how many."""
    step, count = chooser.stepper(stretch, session.kept), 0
    watched, speculation = session.is_watched, chooser.speculation if runs_ahead else None
    asks_first = not runs_ahead or (stretch.overwrites and session.returns_cache)

    def is_over() -> bool:
        return chooser.finished() or (watched and not stretch.is_current())

    try:
        while count < stretch.steps and not (session.may_have_hooks() or (asks_first and is_over())):
            if (
                speculation is not None
                and speculation.is_due(stretch.steps - count)
                and speculation.begin(stretch, chooser.sequences, count)
            ):
                for _ in chooser.speculate(speculation):
                    count += 1
                speculation.end()
                if chooser.finished():
                    break
                continue
            step()  # before anyone asks whether it is needed, so that the GPU never waits for the host
            if is_over():
                chooser.reject()
                break
            count += 1
            if watched:
                stretch.room.commit(count)
            chooser.accept()
    finally:
        if not watched:
            stretch.room.commit(count)
    return count
