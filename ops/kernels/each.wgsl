{# One invocation for each element of `domain`, or each run of four along its last axis. #}
{% set four = "4" if vector else "" %}
{% set extents = domain[:-1] + ((domain[-1] + 3) // 4,) if vector else domain %}
{% set indices %}{% for _ in domain %}i{{ loop.index0 }}{{ ", " if not loop.last }}{% endfor %}{% endset %}
{{ body }}

fn kernel(group: i32, lane: i32) {
  var rest = u32(group * THREADS + lane);
{% for extent in extents | reverse %}
  let i{{ loop.revindex0 }} = i32(rest % {{ extent }}u){{ " * 4" if vector and loop.first }};
  rest /= {{ extent }}u;
{% endfor %}
  if (rest == 0u) {
{% if body %}
    store{{ four }}({{ indices }}{{ ", " if domain }}element{{ four }}({{ indices }}));
{% else %}
    store{{ four }}({{ indices }});
{% endif %}
  }
}
