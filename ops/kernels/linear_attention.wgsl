{#
A head's state is a matrix of COLUMNS by KEY, whose columns do not depend on each other. A TEAM of
invocations keeps one column in registers from the first token to the last, OWN vectors each.

Tokens come a CHUNK at a time. The workgroup stages their keys, queries, values and gates, applies
them in order, and then adds up the members' shares of the outputs.
#}
{% set own = range(OWN) %}
{% set tables = ["key", "query"] + (["decay"] if delta and per_key else []) %}
{# Four elements of a vector of length KEY. Those past its end are zero. #}
{% macro part(name, indices, n) -%}
{% if 4 * (n + 1) * TEAM <= KEY -%}
load4_{{ name }}({{ indices }}, place({{ n }}, member))
{%- else -%}
select(vec4(0.0), load4_{{ name }}({{ indices }}, min(place({{ n }}, member), {{ (KEY - 1) // 4 * 4 }})), place({{ n }}, member) < KEY)
{%- endif %}
{%- endmacro %}
{% for name in tables %}
var<workgroup> {{ name }}_chunk: array<array<vec4<f32>, OWN * TEAM>, CHUNK>;
{% endfor %}
var<workgroup> value_chunk: array<f32, CHUNK * TEAMS>;
{% if delta %}
var<workgroup> beta_chunk: array<f32, CHUNK>;
{% if not per_key %}
var<workgroup> decay_chunk: array<f32, CHUNK>;
{% endif %}
{% else %}
var<workgroup> dt_chunk: array<f32, CHUNK * TEAMS>;
{% endif %}
var<workgroup> shares: array<f32, CHUNK * THREADS>;

fn place(vector: i32, member: i32) -> i32 {
  return 4 * (vector * TEAM + member);
}

{% if delta %}
{% if TEAM > 1 %}
// Sums take turns at the two halves, so each needs only one barrier.
var<workgroup> terms: array<f32, 2 * THREADS>;
var<private> turn: i32;

{% endif %}
fn team_sum(term: f32, team: i32, member: i32) -> f32 {
{% if TEAM > 1 %}
  turn = 1 - turn;
  let first = (turn & 1) * THREADS + team * TEAM;
  terms[first + member] = term;
  workgroupBarrier();
  return {% for m in range(TEAM) %}terms[first + {{ m }}]{{ " + " if not loop.last }}{% endfor %};
{% else %}
  return term;
{% endif %}
}

{% endif %}
// Team n stages the vectors of the chunk's token n.
fn stage_vectors(head: i32, first: i32, count: i32, team: i32, member: i32) {
  let time = first + team;
{% for name in tables %}{% for n in own %}
  var {{ name }}{{ n }} = vec4(0.0);
{% endfor %}{% endfor %}
{% if delta %}
  var beta = 0.0;
{% if not per_key %}
  var decay = 0.0;
{% endif %}
{% endif %}
  if (team < count) {
{% for name in tables %}{% for n in own %}
    {{ name }}{{ n }} = {{ part(name, "time, head" ~ (" / SHARING" if name != "decay" else ""), n) }};
{% endfor %}{% endfor %}
{% if delta %}
    beta = load_beta(time, head);
{% if not per_key %}
    decay = load_decay(time, head, 0);
{% endif %}
{% endif %}
  }
{% for name in ("key", "query") if delta %}
  let {{ name }}_squares = {% for n in own %}dot({{ name }}{{ n }}, {{ name }}{{ n }}){{ " + " if not loop.last }}{% endfor %};
  let {{ name }}_scale = inverseSqrt(team_sum({{ name }}_squares, team, member) + EPSILON);
{% endfor %}
  if (team < count) {
{% for n in own %}
    key_chunk[team][{{ n }} * TEAM + member] = key{{ n }}{{ " * key_scale" if delta }};
    query_chunk[team][{{ n }} * TEAM + member] = query{{ n }}{{ " * (query_scale * SCALE)" if delta }};
{% if "decay" in tables %}
    decay_chunk[team][{{ n }} * TEAM + member] = exp(decay{{ n }});
{% endif %}
{% endfor %}
{% if delta %}
    if (member == 0) {
      beta_chunk[team] = beta;
{% if not per_key %}
      decay_chunk[team] = exp(decay);
{% endif %}
    }
{% endif %}
  }
}

fn kernel(group: i32, lane: i32) {
  let row = group / (HEADS * TILES);
  let head = group / TILES % HEADS;
  let left = group % TILES * TEAMS;
  let team = lane / TEAM;
  let member = lane % TEAM;
  let column = min(left + team, COLUMNS - 1);
  let source = load_rows(row, 0);
  let destination = load_rows(row, 1);
  let start = clamp(load_rows(row, 3), 0, TOKENS);
  let end = start + clamp(load_rows(row, 2), 0, TOKENS - start);

{% for n in own %}
  var state{{ n }} = vec4(0.0);
{% endfor %}
  if (source >= 0 && source < leading_state()) {
{% for n in own %}
    state{{ n }} = {{ part("state", "source, head, column", n) }};
{% endfor %}
  }
{% if not delta %}
  let own_head = (head * COLUMNS + column) / WIDTH;
{% for n in own %}
  let rate{{ n }} = {{ part("rate", "own_head", n) if per_key else "load_rate(own_head, 0)" }};
{% endfor %}
{% endif %}

  for (var first = start; first < end; first += CHUNK) {
    let count = min(end - first, CHUNK);
    for (var cell = lane; cell < count * TEAMS; cell += THREADS) {
      let time = first + cell / TEAMS;
      let at = min(left + cell % TEAMS, COLUMNS - 1);
      value_chunk[cell] = load_value(time, head, at);
{% if not delta %}
      dt_chunk[cell] = load_dt(time, (head * COLUMNS + at) / WIDTH);
{% endif %}
    }
    stage_vectors(head, first, count, team, member);
    workgroupBarrier();

    for (var token = 0; token < count; token++) {
      let cell = token * TEAMS + team;
{% for n in own %}
      let key{{ n }} = key_chunk[token][{{ n }} * TEAM + member];
{% if delta %}
      state{{ n }} *= decay_chunk[token]{{ "[%d * TEAM + member]" % n if per_key }};
{% else %}
      state{{ n }} *= exp(dt_chunk[cell] * rate{{ n if per_key else 0 }});
{% endif %}
{% endfor %}
{% if delta %}
      let recalled = team_sum({% for n in own %}dot(state{{ n }}, key{{ n }}){{ " + " if not loop.last }}{% endfor %}, team, member);
      let written = beta_chunk[token] * (value_chunk[cell] - recalled);
{% else %}
      let written = value_chunk[cell];
{% endif %}
      var share = vec4(0.0);
{% for n in own %}
      state{{ n }} += written * key{{ n }};
      share += state{{ n }} * query_chunk[token][{{ n }} * TEAM + member];
{% endfor %}
      shares[token * THREADS + lane] = (share.x + share.y) + (share.z + share.w);
    }
    workgroupBarrier();

    for (var cell = lane; cell < count * TEAMS; cell += THREADS) {
      let time = first + cell / TEAMS;
      let at = left + cell % TEAMS;
      if (at < COLUMNS) {
        store(time, head, at, {% for m in range(TEAM) %}shares[cell * TEAM + {{ m }}]{{ " + " if not loop.last }}{% endfor %});
      }
    }
  }

  if (destination >= 0 && destination < leading_state() && left + team < COLUMNS) {
{% for n in own %}
    if (place({{ n }}, member) < KEY) {
      update4_state(destination, head, column, place({{ n }}, member), state{{ n }});
    }
{% endfor %}
  }
}
