{# Four channels of one window of x, which is (batch, *sides, channels).
   `kind` is max, average or argmax. A `traced` argmax continues from an earlier pass's positions. #}
{% set axes = range(windows | length) %}
{% set at %}batch, {% for n in axes %}p{{ n }}, {% endfor %}channel{% endset %}
fn element4(batch: i32, {% for n in axes %}o{{ n }}: i32, {% endfor %}channel: i32) -> vec4<Element> {
{% for w in windows %}
{% set n = loop.index0 %}
{% if w.adaptive %}
  let start{{ n }} = o{{ n }} * {{ w.length }} / {{ w.count }};
  let end{{ n }} = ((o{{ n }} + 1) * {{ w.length }} + {{ w.count - 1 }}) / {{ w.count }};
{% else %}
  let start{{ n }} = o{{ n }} * {{ w.stride }} - {{ w.padding }};
  let end{{ n }} = min(start{{ n }} + {{ (w.taps - 1) * w.dilation + 1 }}, {{ w.length }});
{% endif %}
{% endfor %}
{% if kind == "average" %}
  var total = vec4(0.0);
{% else %}
  var best = vec4({{ "-infinity()" if floats else literal(-2147483648) }});
  var winner = vec4(-1);
{% endif %}

{% for w in windows %}
{% set n = loop.index0 %}
{% if w.taps != 1 %}
  for (var tap{{ n }} = 0; tap{{ n }} < {{ w.taps }}; tap{{ n }}++) {
    let p{{ n }} = start{{ n }} + tap{{ n }} * {{ w.dilation }};
{% else %}
  {
    let p{{ n }} = start{{ n }};
{% endif %}
{% endfor %}
    if ({% for n in axes %}{{ " & " if n }}(p{{ n }} >= 0) & (p{{ n }} < end{{ n }}){% endfor %}) {
      let value = load4_x({{ at }});
{% if kind == "average" %}
      total += value;
{% else %}
      let wins = {{ "((value > best) & !is_nan4(best)) | is_nan4(value)" if floats else "value > best" }};
      best = select(best, value, wins);
{% endif %}
{% if kind == "argmax" %}
{% if traced %}
      let position = load4_positions({{ at }});
{% else %}
      var flat_position = 0;
{% for w in windows %}
      flat_position = flat_position * {{ w.length }} + p{{ loop.index0 }};
{% endfor %}
      let position = vec4(flat_position);
{% endif %}
      winner = select(winner, position, wins | (winner < vec4(0)));
{% endif %}
    }
{% for w in windows %}
  }
{% endfor %}

{% if kind != "average" %}
  return {{ "best" if kind == "max" else "winner" }};
{% elif divisor %}
  return total / {{ literal(divisor | float) }};
{% else %}
  var count = 1;
{% for w in windows %}
{% set n = loop.index0 %}
{% if count_padding %}
  count *= min({{ w.taps }}, {{ w.length + w.padding }} - start{{ n }});
{% else %}
  count *= end{{ n }} - max(start{{ n }}, 0);
{% endif %}
{% endfor %}
  return total / f32(count);
{% endif %}
}
