{# One padded pixel of x, which is (batch, *sides, channels). #}
{% set four = "4" if vector else "" %}
fn inside(position: i32, last: i32) -> i32 {
  return {{ "last - abs(last - abs(position))" if mode == "reflection" else "clamp(position, 0, last)" }};
}

fn element{{ four }}(batch: i32, {% for _ in lengths %}o{{ loop.index0 }}: i32, {% endfor %}channel: i32) -> {{ "vec4<Element>" if vector else "Element" }} {
{% for length in lengths %}
  let p{{ loop.index0 }} = inside(o{{ loop.index0 }} - {{ literal(before[loop.index0]) }}, {{ length - 1 }});
{% endfor %}
  return load{{ four }}_x(batch, {% for _ in lengths %}p{{ loop.index0 }}, {% endfor %}channel);
}
