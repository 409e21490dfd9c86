"""What generate.js needs to know of a program that `export_generator` made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from wgtorch.errors import require
from wgtorch.ops.sampling import Ban, Choice
from wgtorch.program import generation
from wgtorch.program.capacity import SNAPSHOTS, Extent, extents
from wgtorch.program.generation import Generation, Tokenizing
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.steps import FEATURES, is_packed
from wgtorch.program.vision import VISION, Vision, sees, step_of
from wgtorch.tasks.generation.control_tokens import control_tokens
from wgtorch.web.store import Json, Store, in_camel_case
from wgtorch.web.task_record import preparation_json


def json_of(store: Store, wholes: Sequence[Program | Model]) -> Json | None:
    """None if the programs do not generate."""
    programs = [step_of(each) for each in wholes if generation.generates(each) or sees(each)]
    if not programs:
        return None
    facts, *others = map(Generation.of, programs)
    alike = all(extents(each) == extents(programs[0]) for each in programs)
    problem = "the programs are not the same model: their tokenizers or generation settings differ"
    alike &= len(programs) == len(wholes) and all(other == facts for other in others)
    require(alike, problem)
    alone = FEATURES in programs[0].inputs and not sees(wholes[0])
    require(not alone, "this is the text program alone: bundle its whole model")
    segmenter = facts.tokenizer and facts.tokenizer.segmenter
    tokenizer = facts.tokenizer and {
        "definition": store.add_file(facts.tokenizer.definition.encode(), ".json"),
        "segmenter": segmenter and store.add_file(segmenter.encode(), ".json"),
        **text_json(facts.tokenizer),
    }
    return {
        **(_vision_json(wholes[0], facts) if isinstance(wholes[0], Model) else {}),
        "context": facts.context,
        "limit": generation.limit_of(programs[0]),
        "packed": is_packed(programs[0]),
        "extents": {
            name: {"ring": kind.ring, "snapshots": SNAPSHOTS * kind.recurrent}
            for name, kind in (extents(programs[0]) | {generation.HISTORY: Extent()}).items()
        },
        "suppressed": facts.suppressed,
        "suppressedFirst": facts.suppressed_first,
        "renormalises": facts.renormalises,
        "vocabulary": generation.vocabulary_of(programs[0]),
        "settings": in_camel_case(vars(facts.settings)),
        "endTokens": facts.end_tokens,
        "opening": facts.opening,
        "languages": facts.languages,
        "speech": facts.speech and in_camel_case(vars(facts.speech)),
        "forcedFirst": facts.forced_first,
        "forcedLast": facts.forced_last,
        "choice": in_camel_case(Choice()._asdict()),
        "languagesOnly": Ban.AS_A_LANGUAGE,
        "tokenizer": tokenizer,
        "ropeSwitch": facts.rope_switch and vars(facts.rope_switch),
    }


def _vision_json(model: Model, facts: Generation) -> Json:
    from wgtorch.tasks.generation.pictures import PictureCodec

    vision = Vision.of(step_of(model))
    require(facts.tokenizer, "a chat about pictures needs its tokenizer")
    assert facts.tokenizer is not None
    before, after = PictureCodec(facts.tokenizer, facts.context, vision).margins()
    rest = {"before": before, "after": after, "image": preparation_json(model.programs[VISION])}
    return {"vision": asdict(vision, dict_factory=in_camel_case) | rest}


def text_json(facts: Tokenizing) -> Json:
    return {
        "chatTemplate": facts.chat_template,
        "specialTokens": facts.special_tokens,
        "namedTemplates": facts.named_templates,
        "controlTokens": [token.id for token in control_tokens(facts) if not token.special],
        "cleanUpSpaces": facts.clean_up_spaces,
        "stopStrings": facts.stop_strings,
        "languages": facts.languages,
    }
