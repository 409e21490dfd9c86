{#
Flash attention with both products in packed f16. A team of invocations has eight queries, which are
the lanes of two vectors. For the first product each member has four of a chunk's keys, and for
the second eight columns of the values. The softmax, and the sums over chunks, are in f32.

An invocation repeats a product in f32 if its scores are too large for f16 to tell apart, or if its
weighted sums are not finite.

Weights are measured from their own chunk's peak, and not the highest so far: beside a key that takes
nearly all the weight, the other keys' products would underflow. The sums grow to match, by up to
exp(MOST_RISE).
#}
{% import "packed.wgsl" as packed %}
{% import "slots.wgsl" as slots %}
{% set keys, halves, columns = range(4), range(2), range(8) %}
{% set lanes = "xyzw" %}
{% set ragged = causal or KEYS % tile.chunk or SPAN % tile.chunk %}
{% set chunk_quads = tile.chunk // 4 %}
const TEAMS = {{ tile.teams }}u;
const MEMBERS = {{ tile.members }}u;
const CHUNK = {{ tile.chunk }};
const MOST_RISE = 16.0;

{{ packed.declarations() }}
var<workgroup> queries: array<Half4, {{ 2 * KEY_VECTORS * tile.query_pitch }}>;
// First the keys, and then their weights.
var<workgroup> stage: array<Half4, {{ tile.stage }}>;
var<workgroup> values: array<Half4, {{ 2 * chunk_quads * tile.value_pitch }}>;
var<workgroup> shares: array<vec4<f32>, 2 * THREADS>;

{% include "attention_finish.wgsl" %}
{% include "attention_common.wgsl" %}

fn four_queries(batch: i32, head: i32, first: i32, d: u32) -> mat4x4<f32> {
  return mat4x4({% for r in range(4) %}load4_q(batch, head, min(first + {{ r }}, QUERIES - 1), 4 * i32(d)){{ ", " if not loop.last }}{% endfor %});
}

{% macro across_team(name, combine) %}
{% for h in halves %}
    shares[({{ h }}u * MEMBERS + member) * TEAMS + team] = {{ name }}{{ h }};
{% endfor %}
    workgroupBarrier();
{% for h in halves %}
    {{ name }}{{ h }} = shares[{{ h * THREADS }}u + team];
{% for other in range(1, tile.members) %}
    {{ name }}{{ h }} = {{ combine % (name ~ h, "shares[%du + team]" % (h * THREADS + other * tile.teams)) }};
{% endfor %}{% endfor %}
{%- endmacro %}

{% macro multiply(rows, quads, a, a_pitch, b) %}
{% set count = tile.at_once(quads) %}
{{ packed.parts(rows, 2) }}
      for (var turn = 0u; turn < {{ quads // count }}u; turn++) {
        let a_at = turn * {{ count * a_pitch }}u + 2u * member;
        let b_at = turn * {{ count * tile.query_pitch }}u + 2u * team;
{{ packed.multiply(rows, 2, count, quads, (a, "a_at", a_pitch, tile.members), (b, "b_at", tile.query_pitch, tile.teams)) }}
      }
{%- endmacro %}

{# An invocation's n-th key, or column. They come in fours. #}
{% macro own(n) %}4 * i32(member) + {{ n // 4 * 4 * tile.members + n % 4 }}{% endmacro %}

fn kernel(group: i32, lane: i32) {
  let tiles = (QUERIES + {{ tile.rows - 1 }}) / {{ tile.rows }};
  // Under a causal mask the last queries have the most work, so they start first.
  let first = (tiles - 1 - group % tiles) * {{ tile.rows }};
  let split = group / tiles % SPLITS;
  let head = group / (tiles * SPLITS) % HEADS;
  let batch = group / (tiles * SPLITS * HEADS);
  // Neighbouring lanes pair up, as in gemm.wgsl.
  let team = u32(lane) / (2u * MEMBERS) * 2u + u32(lane) % 2u;
  let member = u32(lane) / 2u % MEMBERS;

  for (var slot = u32(lane); slot < u32(KEY_VECTORS) * 2u * TEAMS; slot += u32(THREADS)) {
    let d = slot / (2u * TEAMS);
    let four = slot % (2u * TEAMS);
    let rows = four_queries(batch, head, first + 4 * i32(four), d);
{% call(j) packed.keep("queries", "0u", tile.query_pitch, KEY_VECTORS, "d", "four", true) %}narrowed(rows[{{ j }}]){% endcall %}
  }

{% for h in halves %}
  let query{{ h }} = first + 4 * i32(team + {{ h }}u * TEAMS);
  var peak{{ h }} = vec4(-infinity());
  var total{{ h }} = vec4(0.0);
{% for c in columns %}
  var sum{{ c }}_{{ h }} = vec4(0.0);
{% endfor %}{% endfor %}
  let end = {{ "min(KEYS, first + %d)" % tile.rows if causal else "min(KEYS, (split + 1) * SPAN)" if SPAN else "KEYS" }};
  for (var start = split * SPAN; start < end; start += CHUNK) {
    let last = {{ "min(CHUNK, end - start) - 1" if ragged else "CHUNK - 1" }};
    // Loads start before the barrier, so that they wait while slower invocations finish.
{% for name, sharing, width in (("k", "KEY_SHARING", KEY_VECTORS), ("v", "VALUE_SHARING", VALUE_VECTORS)) %}
{% call(n, slot, guard) slots.wrapping(chunk_quads * width, THREADS) %}
    let four_{{ name }}{{ n }} = {{ slot }} / {{ width }}u;
    let vector_{{ name }}{{ n }} = {{ slot }} % {{ width }}u;
{% for j in range(4) %}
    let {{ name }}{{ n }}_{{ j }} = fetch4_{{ name }}(batch, head / {{ sharing }}, start + min(4 * i32(four_{{ name }}{{ n }}) + {{ j }}, last), 4 * i32(vector_{{ name }}{{ n }}));
{% endfor %}
{% endcall %}
{% endfor %}
    workgroupBarrier();
{% call(n, slot, guard) slots.wrapping(chunk_quads * KEY_VECTORS, THREADS) %}
    {{ guard }}{
{% call(j) packed.keep("stage", "0u", tile.key_pitch, KEY_VECTORS, "vector_k%d" % n, "four_k%d" % n, true) %}Half4(k{{ n }}_{{ j }}){% endcall %}
    }
{% endcall %}
{% call(n, slot, guard) slots.wrapping(chunk_quads * VALUE_VECTORS, THREADS) %}
    {{ guard }}{
{% call(j) packed.keep("values", "0u", tile.value_pitch, chunk_quads, "four_v%d" % n, "vector_v%d" % n, false) %}Half4(v{{ n }}_{{ j }}){% endcall %}
    }
{% endcall %}
    workgroupBarrier();

{% for n in keys %}{% for h in halves %}
    var score{{ n }}_{{ h }} = vec4(0.0);
{% endfor %}{% endfor %}
    var bulk = Half4();
    {
{{ multiply(4, KEY_VECTORS, "stage", tile.key_pitch, "queries") }}
{% for n in keys %}{% for h in halves %}
      let product{{ n }}_{{ h }} = {{ packed.sums(n, h) }};
      score{{ n }}_{{ h }} = vec4<f32>(product{{ n }}_{{ h }});
      bulk += abs(product{{ n }}_{{ h }});
{% endfor %}{% endfor %}
    }
    // As bits, NaN is above every number.
    if (any(bitcast<vec4<u32>>(vec4<f32>(bulk)) > vec4(bitcast<u32>({{ literal(tile.most_bulk(scale)) }})))) {
{% for n in keys %}{% for h in halves %}
      score{{ n }}_{{ h }} = vec4(0.0);
{% endfor %}{% endfor %}
      for (var d = 0u; d < u32(KEY_VECTORS); d++) {
{% for h in halves %}
        let rows{{ h }} = four_queries(batch, head, query{{ h }}, d);
{% endfor %}
{% for n in keys %}
        let key{{ n }} = load4_k(batch, head / KEY_SHARING, start + min({{ own(n) }}, last), 4 * i32(d));
{% for h in halves %}
        score{{ n }}_{{ h }} += key{{ n }} * rows{{ h }};
{% endfor %}{% endfor %}
      }
    }

{% for h in halves %}
    var top{{ h }} = peak{{ h }} + (log(max(total{{ h }}, vec4(1.0))) - MOST_RISE);
{% for n in keys %}
    score{{ n }}_{{ h }} = vec4({% for r in range(4) %}masked(score{{ n }}_{{ h }}.{{ lanes[r] }}, bias(batch, head, query{{ h }} + {{ r }}, start + min({{ own(n) }}, last))){{ ", " if not loop.last }}{% endfor %});
{% if ragged %}
    score{{ n }}_{{ h }} = select(vec4(-infinity()), score{{ n }}_{{ h }}, {{ own(n) }} <= last);
{% endif %}
    top{{ h }} = max(top{{ h }}, score{{ n }}_{{ h }});
{% endfor %}{% endfor %}
{{ across_team("top", "max(%s, %s)") }}
{% for h in halves %}
    let origin{{ h }} = vec4({% for l in lanes %}origin_of(top{{ h }}.{{ l }}){{ ", " if not loop.last }}{% endfor %});
    let fade{{ h }} = exp(peak{{ h }} - origin{{ h }});
    peak{{ h }} = top{{ h }};
    total{{ h }} *= fade{{ h }};
    {
{% for n in keys %}
      let weight{{ n }} = exp(score{{ n }}_{{ h }} - origin{{ h }});
{% endfor %}
      total{{ h }} += weight0 + weight1 + weight2 + weight3;
{% call(j) packed.keep("stage", "0u", tile.query_pitch, chunk_quads, "member", "(team + %du * TEAMS)" % h, false) %}Half4(weight{{ j }}){% endcall %}
    }
{% endfor %}
    workgroupBarrier();

{{ multiply(8, chunk_quads, "values", tile.value_pitch, "stage") }}
{% for c in columns %}{% for h in halves %}
    let weighted{{ c }}_{{ h }} = {{ packed.sums(c, h) }};
{% endfor %}{% endfor %}
    if (are_finite(vec4<f32>({% for c in columns %}{% for h in halves %}{{ " + " if c or h }}weighted{{ c }}_{{ h }}{% endfor %}{% endfor %}))) {
{% for c in columns %}{% for h in halves %}
      sum{{ c }}_{{ h }} = fma(sum{{ c }}_{{ h }}, fade{{ h }}, vec4<f32>(weighted{{ c }}_{{ h }}));
{% endfor %}{% endfor %}
    } else {
{% for c in columns %}{% for h in halves %}
      sum{{ c }}_{{ h }} *= fade{{ h }};
{% endfor %}{% endfor %}
      for (var line = 0u; line < {{ 2 * chunk_quads }}u; line++) {
{% for h in halves %}
        let at{{ h }} = line * {{ tile.query_pitch }}u + 2u * (team + {{ h }}u * TEAMS);
        let pairs{{ h }} = mat2x4(vec4<f32>(vec4(stage[at{{ h }}].xz, stage[at{{ h }} + 1u].xz)), vec4<f32>(vec4(stage[at{{ h }}].yw, stage[at{{ h }} + 1u].yw)));
{% endfor %}
{% for c in columns %}
        let pair{{ c }} = vec2<f32>(values[line * {{ tile.value_pitch }}u + u32({{ own(c) }}) / 2u].{{ ("xy", "zw")[c % 2] }});
{% for h in halves %}
        sum{{ c }}_{{ h }} += pairs{{ h }} * pair{{ c }};
{% endfor %}{% endfor %}
      }
    }
  }

{{ across_team("total", "%s + %s") }}
{% for h in halves %}{% for v in range(2) %}
  let result{{ v }}_{{ h }} = transpose(mat4x4({% for c in range(4) %}sum{{ 4 * v + c }}_{{ h }}{{ ", " if not loop.last }}{% endfor %}));
{% for r in range(4) %}
  if (query{{ h }} + {{ r }} < QUERIES && member + {{ v }}u * MEMBERS < u32(VALUE_VECTORS)) {
    finish(batch, query{{ h }} + {{ r }}, head, split, i32(member + {{ v }}u * MEMBERS), result{{ v }}_{{ h }}[{{ r }}], peak{{ h }}[{{ r }}], total{{ h }}[{{ r }}]);
  }
{% endfor %}{% endfor %}{% endfor %}
}
