{#
A workgroup takes one row through several stages. Each stage adds up the LENGTH rows of a matrix:
of x itself if it pools, and otherwise of a weight, scaled by the results of the stage before.
Neighbouring lanes have neighbouring columns, and where those are few, slices share out the rows.
A row has PARTS workgroups, which all do the earlier stages, and divide the last between them.
#}
{% set at_once = range(8) %}
var<workgroup> partial: array<vec4<f32>, THREADS>;
// A stage reads one half, and writes the other.
var<workgroup> results: array<f32, 2 * WIDEST>;

{% for stage in stages %}
{% set n = loop.index0 %}
{% set length, vectors = "LENGTH%d" % n, "VECTORS%d" % n %}
{% set matrix = "x" if stage.pools else "weight%d" % n %}
{% for expression, operands in stage.steps %}
fn step{{ n }}_{{ loop.index0 }}({% for each in operands %}{{ "abcdefghijklmnopqrstuvwxyz"[loop.index0] }}: {{ "f32" if each is string or each is float else "i32" }}, {% endfor %}) -> f32 {
  return {{ expression }};
}

{% endfor %}
fn finish{{ n }}(row: i32, column: i32, sum: vec4<f32>) {
{% if loop.last %}
  store4(0, row, column, sum);
{% else %}
  var value = sum;
{% for term in stage.terms %}
  let {{ term }} = load4_{{ term }}(row, column);
{% endfor %}
{% for _, operands in stage.steps %}
{% set step = "step%d_%d" % (n, loop.index0) %}
  value = vec4({% for l in "xyzw" %}{{ step }}({% for each in operands %}{{ "%s.%s" % (each, l) if each is string else literal(each) }}, {% endfor %}), {% endfor %});
{% endfor %}
{% for l in "xyzw" %}
  results[{{ n % 2 }} * WIDEST + column + {{ loop.index0 }}] = value.{{ l }};
{% endfor %}
{% endif %}
}

fn stage{{ n }}(row: i32, part: i32, lane: i32) {
{% set parts = "PARTS" if loop.last else 1 %}
  let share = ({{ vectors }} + {{ parts }} - 1) / {{ parts }};
  let rounds = (share + THREADS - 1) / THREADS;
  let across = (share + rounds - 1) / rounds;
  let slices = min(min(THREADS / across, MOST_SLICES), ({{ length }} + 3) / 4);
  let slice = lane / across;
  for (var turn = 0; turn < rounds; turn++) {
    let vector = ({{ "part" if loop.last else 0 }} * rounds + turn) * across + lane % across;
    let column = 4 * min(vector, {{ vectors }} - 1);
    var sum = vec4(0.0);
    for (var start = select({{ length }}, slice, slice < slices); start < {{ length }}; start += {{ at_once | length }} * slices) {
{% for i in at_once %}
      let k{{ i }} = min(start + {{ i }} * slices, {{ length }} - 1);
      let held{{ i }} = fetch4_{{ matrix }}({{ "row" if stage.pools else 0 }}, k{{ i }}, column);
{% endfor %}
{% for i in at_once %}
{% set scale = "" if stage.pools else " * " ~ ("results[%d * WIDEST + k%d]" % ((n - 1) % 2, i) if n else "load_x(0, row, k%d)" % i) %}
      sum += select(vec4(0.0), widen_{{ matrix }}(held{{ i }}){{ scale }}, start + {{ i }} * slices < {{ length }});
{% endfor %}
    }
    partial[lane] = sum;
    workgroupBarrier();
    if (slice == 0 && vector < {{ vectors }}) {
      for (var other = 1; other < slices; other++) {
        sum += partial[lane + other * across];
      }
      finish{{ n }}(row, column, sum);
    }
    workgroupBarrier();
  }
}

{% endfor %}
fn kernel(group: i32, lane: i32) {
{% for _ in stages %}
  stage{{ loop.index0 }}(group / PARTS, group % PARTS, lane);
{% endfor %}
}
