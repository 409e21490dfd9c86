{# Four channels of x, which is (batch, *sides, channels), at one point of the grid. #}
{% set axes = range(lengths | length) %}
fn to_pixels(coordinate: f32, side: f32) -> f32 {
  let half_span = select(side, side - 1.0, ALIGN_CORNERS) * 0.5;
  return (coordinate + 1.0) * half_span - select(0.5, 0.0, ALIGN_CORNERS);
}

// Where the padding mode sends a position.
fn padded(position: f32, side: f32) -> f32 {
{% if padding == "zeros" %}
  return position;
{% elif padding == "border" %}
  return clamp(position, 0.0, side - 1.0);
{% else %}
  let edge = select(-0.5, 0.0, ALIGN_CORNERS);
  let period = 2.0 * max(select(side, side - 1.0, ALIGN_CORNERS), 1.0);
  let within = position - edge - floor((position - edge) / period) * period;
  return clamp(min(within, period - within) + edge, 0.0, side - 1.0);
{% endif %}
}

fn element4(batch: i32, point: i32, channel: i32) -> vec4<f32> {
  var total = vec4(0.0);
{% for length in lengths %}
{% set n, side = loop.index0, "f32(%s)" % length %}
  // The grid lists the last side first.
  let wanted{{ n }} = to_pixels(load_grid(batch, point, {{ loop.revindex0 }}), {{ side }});
{% if mode == "cubic" %}
  let source{{ n }} = wanted{{ n }};
{% else %}
  let source{{ n }} = padded(wanted{{ n }}, {{ side }});
{% endif %}
{% endfor %}
{% for length in lengths %}
{% set n, side = loop.index0, "f32(%s)" % length %}
  for (var tap{{ n }} = 0; tap{{ n }} < {{ taps }}; tap{{ n }}++) {
{% if mode == "nearest" %}
    let at{{ n }} = round(source{{ n }});
    let weight{{ n }} = 1.0;
{% elif mode == "linear" %}
    let at{{ n }} = floor(source{{ n }}) + f32(tap{{ n }});
    let weight{{ n }} = 1.0 - abs(source{{ n }} - at{{ n }});
{% else %}
    let pixel{{ n }} = floor(source{{ n }}) + f32(tap{{ n }} - 1);
    let at{{ n }} = round(padded(pixel{{ n }}, {{ side }}));
    let weight{{ n }} = cubic_weight(source{{ n }} - pixel{{ n }}, -0.75);
{% endif %}
    let inside{{ n }} = is_finite(at{{ n }}) & (at{{ n }} >= 0.0) & (at{{ n }} < {{ side }});
{% endfor %}
    if ({% for n in axes %}{{ " & " if n }}inside{{ n }}{% endfor %}) {
      let value = load4_x(batch, {% for n in axes %}i32(at{{ n }}), {% endfor %}channel);
      total += {% for n in axes %}weight{{ n }} * {% endfor %}value;
    }
{% for n in axes %}
  }
{% endfor %}
{% if padding == "zeros" and mode != "nearest" %}
  // Weights that are not numbers spoil even the zeros outside.
  return select(vec4(nan()), total, {% for n in axes %}{{ " & " if n }}is_finite(source{{ n }}){% endfor %});
{% else %}
  return total;
{% endif %}
}
