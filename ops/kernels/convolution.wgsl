{#
Convolution as a matrix product that is never written out. A row of A is an output position, K runs
over the taps and then a group's channels, and `batch` is the group. `axes` are the spatial ones.
A transposed one has `phases`: each row then holds that many neighbouring outputs along each axis.
#}
{% extends tile.core %}
{% block operands %}
// The image, and the position in it that the first tap reads.
fn locate(batch: i32, m: i32) -> vec4<i32> {
  var row = vec4(0);
  var rest = u32(m);
{% for axis in axes | reverse %}
{% if phases %}
  row[{{ loop.revindex }}] = i32(rest % {{ axis.result }}u) + {{ axis.padding }};
{% else %}
  row[{{ loop.revindex }}] = i32(rest % {{ axis.result }}u) * {{ axis.stride }} - {{ axis.padding }};
{% endif %}
  rest /= {{ axis.result }}u;
{% endfor %}
  row[0] = i32(rest);
  return row;
}

fn fetch_a(batch: i32, row: vec4<i32>, k: i32) -> QuadA {
  var tap = u32(k) / {{ padded_channels }}u;
  let channel = k - i32(tap) * {{ padded_channels }};
  var inside = true;
{% for axis in axes | reverse %}
{% set at = "at%d" % loop.revindex %}
{% if phases %}
  let {{ at }}_spread = u32(row[{{ loop.revindex }}] - i32(tap % {{ axis.kernel }}u) * {{ axis.dilation }});
  let {{ at }} = {{ at }}_spread / {{ axis.stride }}u;
  inside &= ({{ at }}_spread % {{ axis.stride }}u == 0u) & ({{ at }}_spread <= {{ (axis.size - 1) * axis.stride }}u);
{% else %}
  let {{ at }} = u32(row[{{ loop.revindex }}] + i32(tap % {{ axis.kernel }}u) * {{ axis.dilation }});
{% if axis.overhangs %}
  inside &= {{ at }} < {{ axis.size }}u;
{% endif %}
{% endif %}
  tap /= {{ axis.kernel }}u;
{% endfor %}
  // Reading a clamped position, rather than branching, lets the loads of a step overlap.
  let held = fetch4_a(row[0], {% for axis in axes %}{{ "i32(min(at%d, %su))" % (loop.index, axis.size - 1) if phases or axis.overhangs else "i32(at%d)" % loop.index }}, {% endfor %}batch, channel);
  return QuadA(held, inside);
}

fn finish(batch: i32, m: i32, n: i32, value: vec4<f32>) {
{% if phases %}
  var rest = u32(m);
  var phase = u32(n) / {{ padded_outputs }}u;
  var inside = true;
{% for axis in axes | reverse %}
{% set count, whole = phases[loop.revindex0], results[loop.revindex0] %}
  let at{{ loop.revindex }} = rest % {{ axis.result }}u * {{ count }}u + phase % {{ count }}u - u32({{ whole.padding % count }});
  inside &= at{{ loop.revindex }} < {{ whole.result }}u;
  rest /= {{ axis.result }}u;
  phase /= {{ count }}u;
{% endfor %}
{% for whole in results %}
  rest = rest * {{ whole.result }}u + at{{ loop.index }};
{% endfor %}
  if (inside) {
    store4(i32(rest), batch, i32(u32(n) % {{ padded_outputs }}u), value);
  }
{% else %}
  store4(m, batch, n, value);
{% endif %}
}
{% endblock %}
