"""Replies in each model's format, and what must be read from them, in Python and JavaScript."""

from tests.generation.models import byte_tokenizer

CITY = {"city": {"$ref": "#/$defs/name"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
_MAYBE = {"note": {"type": ["string", "null"]}, "unit": {"type": "string", "nullable": True}}
_PLACE = {"properties": CITY | _MAYBE, "$defs": {"name": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": _PLACE}},
    {"type": "function", "function": {"name": "now"}},
]
WEATHER, NOW = ("weather", {"city": "12", "days": 3}), ("now", {})
_ARGUMENTS = '{"city": "12", "days": 3}'
_JSON, _NOW = f'{{"name": "weather", "arguments": {_ARGUMENTS}}}', '{"name": "now"}'
_ASTRAY = '<tool_call>{"name": "weather", "args": {"days": 3}}</tool_call>'
_HARMONY = "<|start|> <|channel|> <|message|> <|end|> <|call|> <|constrain|>"
_THINK = "<think> </think>"

FORMATS = {
    # The markers that are tokens, how the prompt ends, the reply; its reasoning, text and calls.
    "plain": ("", "", "\n a <b> [c]\n", "", "\n a <b> [c]\n", []),
    "think": (_THINK, "", "\n<think>\nHm, é\n\nso\n</think>\n\nYes ", "Hm, é\n\nso", "Yes ", []),
    "opened": (_THINK, "<think>\n", "Hm</think>Yes", "Hm", "Yes", []),
    "cut off": (_THINK, "", "<think>Hm </th", "Hm </th", "", []),
    "late": (_THINK, "", "A<think>Hm</think>B</think>", "Hm", "AB", []),
    "spelled": ("", "", "<think>Hm</think> A <think> tag", "Hm", "A <think> tag", []),
    "hermes": (
        "<tool_call> </tool_call>",
        "",
        f"Wait.\n<tool_call>\n{_JSON}\n</tool_call>\n<tool_call>{_NOW}</tool_call>\n",
        *("", "Wait.", [WEATHER, NOW]),
    ),
    "marker in an argument": (
        "",
        "",
        '<tool_call>{"name": "a", "arguments": {"b": "</tool_call>\n} {"}}</tool_call>',
        *("", "", [("a", {"b": "</tool_call>\n} {"})]),
    ),
    "broken": ("", "", "<tool_call>{oops}</tool_call>", "", "<tool_call>{oops}</tool_call>", []),
    "qwen3.5": (
        f"{_THINK} <tool_call> </tool_call>",
        "<think>\n",
        "Hm\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n<parameter=on>\nTrue\n</parameter>\n</function>\n"
        "</tool_call>",
        *("Hm", "", [("weather", WEATHER[1] | {"on": True})]),
    ),
    "llama": ("", "", f'{{"name": "weather", "parameters": {_ARGUMENTS}}}', "", "", [WEATHER]),
    "llama's tag": ("<|python_tag|>", "", f"<|python_tag|>{_JSON}; {_NOW}", "", "", [WEATHER, NOW]),
    "llama's xml": ("", "", f"<function=weather>{_ARGUMENTS}</function>", "", "", [WEATHER]),
    "json answer": ("", "", '{"name": "Ada"}', "", '{"name": "Ada"}', []),
    "answer that names a tool": ("", "", _NOW, "", _NOW, []),
    "answer in brackets": (
        f"{_THINK} <tool_call> </tool_call>",
        "",
        f"<think>Hm</think>\n[Looking]<s> it up.<tool_call>{_JSON}</tool_call>",
        *("Hm", "[Looking] it up.", [WEATHER]),
    ),
    "arguments astray": ("", "", _ASTRAY, "", _ASTRAY, []),
    "optional texts": (
        "",
        "",
        "<tool_call><function=weather><parameter=note>None</parameter><parameter=unit>null"
        "</parameter><parameter=city>null</parameter></function></tool_call>",
        *("", "", [("weather", {"note": None, "unit": None, "city": "null"})]),
    ),
    "names that are not python's": (
        "",
        "",
        "<|tool_call_start|>[get-time(from='a(b=1)', x-id=-1)]<|tool_call_end|>",
        *("", "", [("get-time", {"from": "a(b=1)", "x-id": -1})]),
    ),
    "call in an argument": ("", "", "[now(at=day(n=1))]", "", "[now(at=day(n=1))]", []),
    "mistral": ("[TOOL_CALLS]", "", f"[TOOL_CALLS] [{_JSON}, {_NOW}]", "", "", [WEATHER, NOW]),
    "magistral": (
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
        "",
        f"[THINK]Hm[/THINK][TOOL_CALLS]weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
        *("Hm", "", [WEATHER, NOW]),
    ),
    "lfm2": (
        "<|tool_call_start|> <|tool_call_end|>",
        "",
        "<|tool_call_start|>[weather(city='12', days=3), now(), "
        r"""f(a=[-1.5, None, True, true], b={'c': "it's \"(x)\"\n"},)]<|tool_call_end|>Done""",
        "",
        "Done",
        [WEATHER, NOW, ("f", {"a": [-1.5, None, True, True], "b": {"c": 'it\'s "(x)"\n'}})],
    ),
    "granite": ("<|tool_call|>", "", f"<|tool_call|>[{_JSON}]", "", "", [WEATHER]),
    "gemma 4": (
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        "",
        "<|channel>thought\nHm<channel|>"
        '<|tool_call>call:f{a:<|"|>{x:"1"}<|"|>,b:[1,{c:true}]}<tool_call|>',
        *("Hm", "", [("f", {"a": '{x:"1"}', "b": [1, {"c": True}]})]),
    ),
    "gemma 3": ("", "", '```tool_code\nprint(weather(city="12", days=3))\n```', "", "", [WEATHER]),
    "harmony": (
        _HARMONY,
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        *("Hm", "Yes", []),
    ),
    "harmony's call": (
        _HARMONY,
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{_ARGUMENTS}<|call|>",
        *("Hm", "", [WEATHER]),
    ),
}
STOPS = [
    # The reply, its stop strings, and the text that is left.
    ("ab世界cd", ["界c"], "ab世"),
    ("aaab", ["aab"], "a"),
    ("abcd", ["abcd", "bc"], "a"),
    ("abc", ["cd"], "abc"),
    ("a<s>b", ["<s>"], "a"),
    ("<think>a\n\nb</think>\n\nc\n\nd", ["\n\n"], "c"),
]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "share": {"type": "integer", "minimum": -3, "maximum": 17},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "share", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", None, 'a"b']}},
}


def with_markers(markers, special=True):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(markers.split(), special_tokens=special)
    return tokenizer
