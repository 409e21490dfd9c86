{#
A workgroup takes one sequence in one direction through all its steps. An invocation has every gate
of four units, and SLICES of them split the product with the last output. The first slice adds up,
and keeps those units' state.
#}
{% set each_gate = range(gates) %}
var<workgroup> output: array<vec4<f32>, VECTORS>;
{% if SLICES > 1 %}
var<workgroup> shares: array<vec4<f32>, {{ gates }} * (THREADS - VECTORS)>;
{% endif %}

{% for name, function in (("sigmoids", "sigmoid"), ("tangents", "hyperbolic_tangent")) %}
fn {{ name }}(x: vec4<f32>) -> vec4<f32> {
  return vec4({{ function }}(x.x), {{ function }}(x.y), {{ function }}(x.z), {{ function }}(x.w));
}

{% endfor %}
fn kernel(group: i32, lane: i32) {
  let batch = group / DIRECTIONS;
  let direction = group % DIRECTIONS;
  let slice = lane / VECTORS;
  let unit = 4 * (lane % VECTORS);
  let is_real = vec4(unit) + vec4(0, 1, 2, 3) < vec4(UNITS);
  var hidden = load4_initial(0, direction, batch, unit);
{% if cell == "lstm" %}
  var memory = load4_initial(1, direction, batch, unit);
{% endif %}

  // Each quad's weights are fetched while the last is multiplied.
{% macro fetch_weights(quad, declare="") %}
{% for k in range(4) %}{% for g in each_gate %}
  {{ declare }}next{{ k }}_{{ g }} = fetch4_weight(direction, {{ ("min(4 * %s + %d, UNITS - 1)" if UNITS % 4 else "4 * %s + %d") % (quad, k) }}, {{ g }}, unit);
{% endfor %}{% endfor %}
{% endmacro %}
{{ fetch_weights("slice", "var ") }}
  for (var step = 0; step < STEPS; step++) {
    let time = select(step, STEPS - 1 - step, direction == 1);
    if (slice == 0) {
      output[lane] = select(vec4(0.0), hidden, is_real);
    }
{% for g in each_gate %}
    let given{{ g }} = load4_inputs(time, batch, direction, {{ g }}, unit);
    var own{{ g }} = vec4(0.0);
{% endfor %}
    workgroupBarrier();

    for (var first = slice; first < VECTORS; first += {{ unrolled }} * SLICES) {
{% for n in range(unrolled) if n * SLICES < VECTORS %}
      if (first + {{ n }} * SLICES < VECTORS) {
        let quad = first + {{ n }} * SLICES;
{% for k in range(4) %}{% for g in each_gate %}
        let weight{{ k }}_{{ g }} = widen_weight(next{{ k }}_{{ g }});
{% endfor %}{% endfor %}
        let following = select(slice, quad + SLICES, quad + SLICES < VECTORS);
{{ fetch_weights("following") | indent(6, first=True) }}
        let last = output[quad];
{% for k in range(4) %}{% for g in each_gate %}
        own{{ g }} = fma(last.{{ "xyzw"[k] * 4 }}, weight{{ k }}_{{ g }}, own{{ g }});
{% endfor %}{% endfor %}
      }
{% endfor %}
    }
{% if SLICES > 1 %}
    if (slice > 0) {
{% for g in each_gate %}
      shares[{{ g }} * (THREADS - VECTORS) + lane - VECTORS] = own{{ g }};
{% endfor %}
    }
{% endif %}
    workgroupBarrier();

    if (slice == 0) {
{% for g in each_gate %}
{% for other in range(SLICES - 1) %}
      own{{ g }} += shares[{{ g }} * (THREADS - VECTORS) + {{ other }} * VECTORS + lane];
{% endfor %}
{% if biased %}
      own{{ g }} += load4_bias(direction, {{ g }}, unit);
{% endif %}
{% endfor %}
{% if cell == "lstm" %}
      memory = sigmoids(given1 + own1) * memory + sigmoids(given0 + own0) * tangents(given2 + own2);
      hidden = sigmoids(given3 + own3) * tangents(memory);
      store4(1, time, batch, direction, unit, memory);
{% elif cell == "gru" %}
      let fresh = tangents(given2 + sigmoids(given0 + own0) * own2);
      hidden = fresh + sigmoids(given1 + own1) * (hidden - fresh);
{% elif cell == "tanh" %}
      hidden = tangents(given0 + own0);
{% else %}
      let sum = given0 + own0;
      hidden = vec4(relu(sum.x), relu(sum.y), relu(sum.z), relu(sum.w));
{% endif %}
      store4(0, time, batch, direction, unit, hidden);
    }
  }
}
