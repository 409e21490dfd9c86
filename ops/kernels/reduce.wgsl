{#
Folds x[OUTER, LENGTH, INNER] along its middle axis, into result[OUTER, PARTS, INNER]. A team
shares each result element, or each four. Neighbouring lanes read neighbouring memory: they are
members of one team when INNER is 1, and of different teams otherwise.
#}
{% import "team.wgsl" as team %}
{% set type = "vec4<Element>" if vector else "Element" %}
{% set four = "4" if vector else "" %}
{% set columns = INNER // 4 if vector else INNER %}
const TEAMS = THREADS / TEAM;
const SPACING = {{ 1 if INNER == 1 else "TEAMS" }};

fn fold(a: Element, b: Element) -> Element {
  return {{ expression }};
}

fn combine(a: {{ type }}, b: {{ type }}) -> {{ type }} {
{% if vector %}
  return vec4(fold(a.x, b.x), fold(a.y, b.y), fold(a.z, b.z), fold(a.w, b.w));
{% else %}
  return fold(a, b);
{% endif %}
}

{{ team.reduction("across_team", type, "combine", TEAM, THREADS) }}

fn kernel(group: i32, lane: i32) {
  let member = lane / SPACING % TEAM;
  let task = group * TEAMS + {{ "lane / TEAM" if INNER == 1 else "lane % TEAMS" }};
  let inner = task % {{ columns }}{{ " * 4" if vector }};
  let part = task / {{ columns }} % PARTS;
  let outer = task / ({{ columns }} * PARTS);

  let identity = {{ type }}({{ literal(identity) }});
  var total = identity;
  for (var step = 0; step < STEPS; step++) {
    let index = (part * STEPS + step) * TEAM + member;
    let value = load{{ four }}_x(min(outer, OUTER - 1), min(index, LENGTH - 1), inner);
    total = combine(total, select(identity, value, index < LENGTH));
  }
  total = across_team(total, lane, member);
  if (member == 0 && outer < OUTER) {
    store{{ four }}(outer, part, inner, total);
  }
}
