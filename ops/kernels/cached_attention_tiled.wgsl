{# What attention_tiled.wgsl needs to read a KV cache. A tile goes only through the keys that it sees. #}
{% include "cached_attention_common.wgsl" %}

// For each of a team's queries.
var<private> earliest: vec4<i32>;
var<private> ends: vec4<i32>;
{% if DISTANCES %}
var<private> own_tokens: vec4<i32>;
var<private> own_positions: vec4<i32>;
{% endif %}

fn look_from(query: i32, past_last: i32) {
{% for r in range(4) %}
  let seen{{ r }} = seen_from(load4_places(min(query + {{ r }}, past_last - 1), 0));
{% endfor %}
  earliest = vec4(seen0.x, seen1.x, seen2.x, seen3.x);
  ends = vec4(seen0.y, seen1.y, seen2.y, seen3.y);
{% if DISTANCES %}
  own_tokens = min(query + vec4(0, 1, 2, 3), vec4(past_last - 1));
  own_positions = vec4({% for r in range(4) %}load_places(own_tokens[{{ r }}], 1){{ ", " if not loop.last }}{% endfor %});
{% endif %}
}

fn biases(batch: i32, head: i32, query: i32, key: i32) -> vec4<f32> {
  let added = vec4({% for r in range(4) %}{{ "bias_at(own_tokens[%d], head, own_positions[%d] - key)" % (r, r) if DISTANCES else "0.0" }}{{ ", " if not loop.last }}{% endfor %});
  return select(vec4(-infinity()), added, (vec4(key) >= earliest) & (vec4(key) < ends));
}

fn masked(product: f32, added: f32) -> f32 {
  return select(scaled(product){{ " + added" if DISTANCES }}, added, is_minus_infinity(added));
}

fn load4_q(batch: i32, head: i32, query: i32, column: i32) -> vec4<f32> {
  return load4_query(query, head, column);
}
{% for short, name in (("k", "keys"), ("v", "values")) %}

fn fetch4_{{ short }}(batch: i32, head: i32, key: i32, column: i32) -> Held_{{ name }} {
  return fetch4_{{ name }}(entry_of(key), head, column);
}

fn widen_{{ short }}(held: Held_{{ name }}) -> vec4<f32> {
  return widen_{{ name }}(held);
}

fn load4_{{ short }}(batch: i32, head: i32, key: i32, column: i32) -> vec4<f32> {
  return load4_{{ name }}(entry_of(key), head, column);
}
{% endfor %}

fn kernel(group: i32, lane: i32) {
  let tiles = (QUERIES + 4 * TEAMS - 1) / (4 * TEAMS);
  let head = group % HEADS;
  let split = group / HEADS % SPLITS;
  // The last queries have the most work, so they start first.
  var first = (tiles - 1 - group / (HEADS * SPLITS)) * 4 * TEAMS;
  let tile_end = min(first + 4 * TEAMS, QUERIES);
  while (first < tile_end) {
    let place = load4_places(first, 0);
    var last = tile_end - 1;
    while (last > first && load_places(last, 0) != place.x) {
      last--;
    }
    let share = share_of(vec2(seen_from(place).x, seen_from(load4_places(last, 0)).y), split);
    if (share.x < share.y) {
      open_slot(place, share.x);
      attend(head, split, first, last + 1, share.x, share.y, lane);
      workgroupBarrier();
    } else if (first + lane <= last) {
      store4(0, first + lane, head, split, 4 * VALUE_VECTORS, vec4(-infinity(), 0.0, 0.0, 0.0));
    }
    first = last + 1;
  }
}
