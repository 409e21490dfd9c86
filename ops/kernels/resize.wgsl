{# Four channels of one new pixel of x, which is (batch, *sides, channels). Along side n it
   blends the old pixels `at{n}` by `weights{n}`, found with torch's own float arithmetic. #}
{% macro blend(chosen) -%}
{% set n = chosen | length %}
{% if n == sides | length -%}
load4_x(batch, {% for tap in chosen %}at{{ loop.index0 }}[{{ tap }}], {% endfor %}channel)
{%- elif taps == 1 -%}
{{ blend(chosen + [0]) }}
{%- else -%}
({% for tap in range(taps) %}{{ "\n    + " if tap }}weights{{ n }}[{{ tap }}] * {{ blend(chosen + [tap]) }}{% endfor %})
{%- endif %}
{%- endmacro %}
fn element4(batch: i32, {% for _ in sides %}o{{ loop.index0 }}: i32, {% endfor %}channel: i32) -> vec4<Element> {
{% for side in sides %}
{% set n = loop.index0 %}
{% if mode == "nearest" or align_corners %}
  let source{{ n }} = f32(o{{ n }}) * {{ side.scale }};
{% else %}
  let source{{ n }} = (f32(o{{ n }}) + 0.5) * {{ side.scale }}{{ " - 0.5" if taps > 1 }};
{% endif %}
{% if mode == "cubic" %}
  let floor{{ n }} = min(i32(floor(source{{ n }})), {{ side.length - 1 }});
  let past{{ n }} = saturate(source{{ n }} - f32(floor{{ n }}));
  let at{{ n }} = clamp(floor{{ n }} + vec4(-1, 0, 1, 2), vec4(0), vec4({{ side.length - 1 }}));
  let weights{{ n }} = vec4({% for tap in range(4) %}cubic_weight(past{{ n }} + {{ literal(1.0 - tap) }}, -0.75), {% endfor %});
{% else %}
  let at{{ n }} = min(i32(source{{ n }}) + vec2(0, 1), vec2({{ side.length - 1 }}));
  let past{{ n }} = saturate(source{{ n }} - f32(at{{ n }}.x));
  let weights{{ n }} = vec2(1.0 - past{{ n }}, past{{ n }});
{% endif %}
{% endfor %}
  return {{ blend([]) }};
}
