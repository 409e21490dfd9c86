{# An invocation copies four features of one token's key, and of its value. #}
{% include "cache.wgsl" %}

fn kernel(group: i32, lane: i32) {
  let task = group * THREADS + lane;
  let column = task % VECTORS;
  let head = task / VECTORS % HEADS;
  let token = task / (VECTORS * HEADS);
  if (token >= TOKENS) {
    return;
  }
  let place = load4_places(token, 0);
{% for name, count in vectors.items() %}
  let {{ name }} = load4_{{ name }}(token, head, 4 * min(column, {{ count - 1 }}));
{% endfor %}
  open_slot(place, place.y);
{% for name, count in vectors.items() %}
  if (column < {{ count }}) {
    update4_{{ name }}s(entry_of(place.y), head, 4 * column, {{ name }});
  }
{% endfor %}
}
