// Greedy suppression of one image's boxes, from place START to END of their ranking. It goes on
// from the list that an earlier launch kept. Each lane takes one box of a chunk, and tries it
// against the list and the chunk's better boxes. One lane then settles the chunk from those bits.

var<workgroup> kept: array<i32, COUNT>;
var<workgroup> chunk: array<i32, THREADS>;
var<workgroup> rivals: array<vec4<u32>, THREADS>;
var<workgroup> filled: i32;

struct Candidate {
  corners: vec4<f32>,
  label: i32,
}

fn candidate(image: i32, index: i32) -> Candidate {
  return Candidate(load4_boxes(image, index, 0), {{ "load_labels(image, index)" if labelled else 0 }});
}

fn area(corners: vec4<f32>) -> f32 {
  return settled((corners.z - corners.x) * (corners.w - corners.y));
}

// With no division, which a GPU rounds as it likes.
fn covers(a: Candidate, b: Candidate) -> bool {
  let sides = max(min(a.corners.zw, b.corners.zw) - max(a.corners.xy, b.corners.xy), vec2(0.0));
  let common_area = settled(sides.x * sides.y);
  let whole = settled(area(a.corners) + area(b.corners)) - common_area;
  return (a.label == b.label) & is_finite(whole) & (common_area > max(OVERLAP * whole, 0.0));
}

// The index of the box at a place of the ranking, or -1 if there is none that scores enough.
fn ranked(image: i32, place: i32) -> i32 {
  if (place >= END) {
    return -1;
  }
  let index = load_order(image, place, 0);
{% if least is none %}
  return index;
{% else %}
  let score = load_scores(image, index);
  return select(-1, index, !is_nan(score) & (score > {{ literal(least * 1.0) }}));
{% endif %}
}

fn bit_of(lane: i32) -> vec4<u32> {
  return select(vec4(0u), vec4(1u << u32(lane & 31)), vec4(0, 1, 2, 3) == vec4(lane >> 5u));
}

fn kernel(image: i32, lane: i32) {
  for (var place = lane; place < COUNT; place += THREADS) {
    kept[place] = load_earlier(image, place);
    let follows_one = place == 0 || load_earlier(image, max(place - 1, 0)) >= 0;
    if (select(place == COUNT - 1, follows_one, kept[place] < 0)) {
      filled = place + i32(kept[place] >= 0);
    }
  }
  for (var start = START; start < END; start += THREADS) {
    let count = workgroupUniformLoad(&filled);
    if (count == COUNT) {
      break;
    }
    var index = ranked(image, start + lane);
    let own = candidate(image, max(index, 0));
    for (var place = 0; place < count && index >= 0; place++) {
      index = select(index, -1, covers(candidate(image, kept[place]), own));
    }
    chunk[lane] = index;
    workgroupBarrier();
    var better = vec4(0u);
    for (var other = 0; other < lane && index >= 0; other++) {
      if (chunk[other] >= 0 && covers(candidate(image, chunk[other]), own)) {
        better |= bit_of(other);
      }
    }
    rivals[lane] = better;
    workgroupBarrier();
    if (lane == 0) {
      var chosen = vec4(0u);
      var next = count;
      for (var other = 0; other < THREADS && next < COUNT; other++) {
        if (chunk[other] >= 0 && all((rivals[other] & chosen) == vec4(0u))) {
          chosen |= bit_of(other);
          kept[next] = chunk[other];
          next++;
        }
      }
      filled = next;
    }
  }
  workgroupBarrier();
  for (var place = lane; place < COUNT; place += THREADS) {
    store(image, place, kept[place]);
  }
}
