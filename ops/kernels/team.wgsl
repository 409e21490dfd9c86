{#
Defines `name(value, lane, member)`, which combines a value over the TEAM invocations that share a
result and gives each of them the answer. Members are SPACING lanes apart. Every invocation of the
workgroup must call it, and only once. `builtin` is the subgroup form of `combine`, for a team that
is the whole workgroup.
#}
{% macro reduction(name, type, combine, team, threads, builtin=None, identity=None) %}
{% if team > 1 %}
var<workgroup> {{ name }}_shared: array<{{ type }}, {{ threads }}>;

{% endif %}
fn {{ name }}(value: {{ type }}, lane: i32, member: i32) -> {{ type }} {
{% if team == 1 %}
  return value;
{% elif builtin %}
  // Nothing here assumes the size of a subgroup, or which lanes it holds.
  {{ name }}_shared[lane] = value;
  workgroupBarrier();
  var total = {{ identity }};
  for (var other = subgroup_lane; other < {{ threads }}; other += subgroup_width) {
    total = {{ combine }}(total, {{ name }}_shared[other]);
  }
  return {{ builtin }}(total);
{% else %}
{% set fan = 16 if team > 32 else 4 if team > 8 else team %}
  // Two rounds: `fan` members each fold a share, then everyone folds those.
  {{ name }}_shared[lane] = value;
  workgroupBarrier();
  let first = lane - member * SPACING;
{% if fan < team %}
  if (member < {{ fan }}) {
    var share = value;
    for (var other = 1; other < {{ team // fan }}; other++) {
      share = {{ combine }}(share, {{ name }}_shared[lane + other * {{ fan }} * SPACING]);
    }
    {{ name }}_shared[lane] = share;
  }
  workgroupBarrier();
{% endif %}
  var total = {{ name }}_shared[first];
  for (var other = 1; other < {{ fan }}; other++) {
    total = {{ combine }}(total, {{ name }}_shared[first + other * SPACING]);
  }
  return total;
{% endif %}
}
{% endmacro %}
