fn rolled(count: i32) -> i32 { return count; }

fn finished() {}
