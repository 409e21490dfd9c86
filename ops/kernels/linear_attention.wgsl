{#
A head's state is a matrix of COLUMNS by KEY, whose columns do not depend on each other. A TEAM of
invocations keeps one column in registers from the first token to the last, OWN vectors each.

Tokens come a CHUNK at a time. The workgroup stages their keys, queries, values and gates, applies
them in order, and then adds up the members' shares of the outputs.

A delta rule must ask the whole team what a key recalls before it can write, and that wait is most
of its time. So it asks for AT_ONCE keys together, and corrects each answer for the writes in
between, through the keys' products with each other. This is the rule's chunked form.
#}
{% set own, steps = range(OWN), range(AT_ONCE) %}
{% set tables = ["key", "query"] + (["decay"] if delta and per_key else []) %}
{# Four elements of a vector of length KEY. Those past its end are zero. #}
{% macro part(name, indices, n) -%}
{% if 4 * (n + 1) * TEAM <= KEY -%}
load4_{{ name }}({{ indices }}, place({{ n }}, member))
{%- else -%}
select(vec4(0.0), load4_{{ name }}({{ indices }}, min(place({{ n }}, member), {{ (KEY - 1) // 4 * 4 }})), place({{ n }}, member) < KEY)
{%- endif %}
{%- endmacro %}
{# Pairs first, so that few additions wait for each other. #}
{% macro total(term, start, count) -%}
{% if count == 1 -%}
{{ term % start }}
{%- else -%}
({{ total(term, start, count // 2) }} + {{ total(term, start + count // 2, count // 2) }})
{%- endif %}
{%- endmacro %}
{% macro product(left, right) -%}
sum_of({% for n in own %}{{ left % n }} * {{ right % n }}{{ " + " if not loop.last }}{% endfor %})
{%- endmacro %}
const SHARE_PITCH = CHUNK * TEAMS + 4;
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
{% if AT_ONCE > 1 %}
// Each key's products with those that are asked together with it.
var<workgroup> overlaps: array<Terms, CHUNK>;
{% endif %}
var<workgroup> shares: array<f32, TEAM * SHARE_PITCH>;

fn sum_of(four: vec4<f32>) -> f32 {
  return (four.x + four.y) + (four.z + four.w);
}

fn place(vector: i32, member: i32) -> i32 {
  return 4 * (vector * TEAM + member);
}

{% if delta %}
alias Terms = {{ "vec%d<f32>" % AT_ONCE if AT_ONCE > 1 else "f32" }};
{% if TEAM > 1 %}
// Sums take turns at the two halves, so each needs only one barrier.
var<workgroup> terms: array<Terms, 2 * (THREADS + TEAMS)>;
var<private> turn: i32;
{% endif %}

fn team_sum(term: Terms, team: i32, member: i32) -> Terms {
{% if TEAM > 1 %}
  turn = 1 - turn;
  let first = ((turn & 1) * TEAMS + team) * (TEAM + 1);
  terms[first + member] = term;
  workgroupBarrier();
  return {{ total("terms[first + %d]", 0, TEAM) }};
{% else %}
  return term;
{% endif %}
}

{% endif %}
// Team n stages the vectors of the chunk's token n. Past the last, they change nothing.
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
  let {{ name }}_squares = team_sum(Terms({{ product(name ~ "%d", name ~ "%d") }}), team, member);
  let {{ name }}_scale = inverseSqrt({{ name }}_squares{{ ".x" if AT_ONCE > 1 }} + EPSILON);
{% endfor %}
  if (team < CHUNK) {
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
{% if AT_ONCE > 1 %}
  workgroupBarrier();
  var products = Terms();
{% for step in steps[:-1] %}
  products[{{ step }}] = {{ product("key%d", "key_chunk[team %% CHUNK / AT_ONCE * AT_ONCE + " ~ step ~ "][%d * TEAM + member]") }};
{% endfor %}
  products = team_sum(products, team, member);
  if (team < CHUNK && member == 0) {
    overlaps[team] = products * key_scale;
  }
{% endif %}
}

fn kernel(group: i32, lane: i32) {
  let row = group / (HEADS * TILES);
  let head = group / TILES % HEADS;
  let left = group % TILES * TEAMS;
  // Neighbouring lanes pair up, as in gemm.wgsl.
  let team = i32(u32(lane) / u32(2 * TEAM) * 2u + u32(lane) % 2u);
  let member = i32(u32(lane) / 2u % u32(TEAM));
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
{% set turns = (CHUNK + TEAM - 1) // TEAM %}
    var values: array<vec2<f32>, {{ turns }}>;
    for (var n = 0; n < {{ turns }}; n++) {
      let time = first + min(lane / TEAMS + n * TEAM, count - 1);
      let at = min(left + lane % TEAMS, COLUMNS - 1);
      values[n] = vec2(load_value(time, head, at), {{ "0.0" if delta else "load_dt(time, (head * COLUMNS + at) / WIDTH)" }});
    }
    stage_vectors(head, first, count, team, member);
    for (var n = 0; n < {{ turns }}; n++) {
      if (lane + n * THREADS < CHUNK * TEAMS) {
        value_chunk[lane + n * THREADS] = values[n].x;
{% if not delta %}
        dt_chunk[lane + n * THREADS] = values[n].y;
{% endif %}
      }
    }
    workgroupBarrier();

    for (var token = 0; token < count; token += AT_ONCE) {
      // These are read before the team's sum, since no load can be moved across its barrier.
      let cell = token * TEAMS + team;
{% for step in steps %}
      var written{{ step }} = value_chunk[cell + {{ step }} * TEAMS];
{% for n in own %}
      let key{{ step }}_{{ n }} = key_chunk[token + {{ step }}][{{ n }} * TEAM + member];
{% endfor %}
{% if delta %}
      let beta{{ step }} = beta_chunk[token + {{ step }}];
{% endif %}
{% if delta and not per_key %}
      let decay{{ step }} = decay_chunk[token + {{ step }}];
{% endif %}
{% if step %}
      let overlap{{ step }} = overlaps[token + {{ step }}];
{% endif %}
{% endfor %}
{% for n in own if per_key or not delta %}
      state{{ n }} *= {{ "decay_chunk[token][%d * TEAM + member]" % n if delta else "exp(dt_chunk[cell] * rate%d)" % (n if per_key else 0) }};
{% endfor %}
{% if delta %}
      let asked = Terms({% for step in steps %}{{ product("state%d", "key" ~ step ~ "_%d") }}{{ ", " if not loop.last }}{% endfor %});
      let answers = team_sum(asked, team, member);
{% for step in steps %}
      var recalled{{ step }} = answers{{ "[%d]" % step if AT_ONCE > 1 }};
{% for earlier in range(step) %}
      recalled{{ step }} = recalled{{ step }} * decay{{ earlier }} + written{{ earlier }} * overlap{{ step }}[{{ earlier }}];
{% endfor %}
      written{{ step }} = beta{{ step }} * (written{{ step }} - recalled{{ step }}{{ " * decay%d" % step if not per_key }});
{% endfor %}
{% endif %}
{% for step in steps %}
{% for n in own %}
      state{{ n }} = state{{ n }}{{ " * decay%d" % step if delta and not per_key }} + written{{ step }} * key{{ step }}_{{ n }};
{% endfor %}
      shares[member * SHARE_PITCH + cell + {{ step }} * TEAMS] = {{ product("state%d", "query_chunk[token + " ~ step ~ "][%d * TEAM + member]") }};
{% endfor %}
    }
    workgroupBarrier();

    for (var cell = lane; cell < count * TEAMS; cell += THREADS) {
      let time = first + cell / TEAMS;
      let at = left + cell % TEAMS;
      if (at < COLUMNS) {
        store(time, head, at, {{ total("shares[%d * SHARE_PITCH + cell]", 0, TEAM) }});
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
