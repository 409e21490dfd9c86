{# Where a sequence's positions lie in a cache. ops/cache.py explains a place. #}
var<private> slot_start: i32;
var<private> capacity: i32;
var<private> lap_start: i32;
var<private> last_entry: i32;

// For positions from `earliest` on, and less than a capacity after it.
fn open_slot(place: vec4<i32>, earliest: i32) {
  capacity = {{ "clamp(place.w, 1, RING)" if RING else "max(place.w, 1)" }};
  slot_start = place.x * capacity;
  lap_start = {{ "max(earliest, 0) / capacity * capacity" if RING else "0" }};
  last_entry = leading_keys() - 1;
}

fn entry_of(position: i32) -> i32 {
  let along = position - lap_start;
  return clamp(slot_start + {{ "select(along, along - capacity, along >= capacity)" if RING else "along" }}, 0, last_entry);
}
