{#
Softmax and normalisation. Each row of x[ROWS, LENGTH] goes to a team, which passes over it two or
three times. Inside `each_element`, `value` is an element, or four, and `index` its place.
#}
{% import "team.wgsl" as team %}
{% set type = "vec4<f32>" if vector else "f32" %}
{% set four = "4" if vector else "" %}
{% macro each_element() %}
  for (var step = 0; step < STEPS; step++) {
    let index = (step * TEAM + member){{ " * 4" if vector }};
    if ({{ "index < LENGTH" if LENGTH % (TEAM * (4 if vector else 1)) else "true" }}) {
      let value = load{{ four }}_x(row, index);
{{ caller() | indent(2, first=True) }}
    }
  }
{% endmacro %}
const SPACING = 1;
{% if subgroups %}
var<private> subgroup_lane: i32;
var<private> subgroup_width: i32;
{% endif %}

fn add(a: f32, b: f32) -> f32 {
  return a + b;
}

fn lanes_sum(v: {{ type }}) -> f32 {
  return {{ "(v.x + v.y) + (v.z + v.w)" if vector else "v" }};
}

{{ team.reduction("team_sum", "f32", "add", TEAM, THREADS, subgroups and "subgroupAdd", "0.0") }}
{% if algorithm.endswith("softmax") %}
{{ team.reduction("team_max", "f32", "max", TEAM, THREADS, subgroups and "subgroupMax", "-infinity()") }}
{% else %}
{{ team.reduction("team_squares", "f32", "add", TEAM, THREADS, subgroups and "subgroupAdd", "0.0") }}
{% endif %}

fn kernel(group: i32, lane: i32) {
  let member = lane % TEAM;
  let task = group * (THREADS / TEAM) + lane / TEAM;
  let row = min(task, ROWS - 1);
{% if algorithm.endswith("softmax") %}
  // `max` may drop a NaN, but the sum does not.
  var peak = {{ type }}(-infinity());
{% call each_element() %}
    peak = max(peak, value);
{%- endcall %}
  let top = team_max({{ "max(max(peak.x, peak.y), max(peak.z, peak.w))" if vector else "peak" }}, lane, member);
  var sum = {{ type }}();
{% call each_element() %}
    sum += exp(value - top);
{%- endcall %}
  // No term exceeds 1, so anything larger came from a NaN: some drivers make exp(NaN) infinite.
  let reached = team_sum(lanes_sum(sum), lane, member);
  let total = select(nan(), reached, is_finite(reached));
{% if algorithm == "softmax" %}
  let scale = 1.0 / total;
{% set result = "exp(value - top) * scale" %}
{% else %}
  let offset = select(log(total), total, is_nan(total));
{% set result = "settled" ~ four ~ "(value - top) - offset" %}
{% endif %}
{% else %}
{% if algorithm == "rms" %}
  let mean = 0.0;
{% else %}
  // Sums are taken from the first element, so a large common offset costs no precision.
  let origin = load_x(row, 0);
  var sum = {{ type }}();
{% call each_element() %}
    sum += value - origin;
{%- endcall %}
  let mean = origin + team_sum(lanes_sum(sum), lane, member) / f32(LENGTH);
{% endif %}
  var squares = {{ type }}();
{% call each_element() %}
    squares += (value - mean) * (value - mean);
{%- endcall %}
  let scale = inverseSqrt(team_squares(lanes_sum(squares), lane, member) / f32(LENGTH) + {{ literal(eps) }});
{% set result = "(value - mean) * scale" %}
{% endif %}
  if (task >= ROWS) {
    return;
  }
{% if algorithm == "moments" %}
  if (member == 0) {
    store(row, 0, mean);
    store(row, 1, scale);
  }
{% else %}
{% call each_element() %}
    store{{ four }}(row, index, {{ result }});
{%- endcall %}
{% endif %}
}
