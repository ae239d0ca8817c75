//! The adapter: stepcheck's stdio protocol (docs/reference/protocol.md) around `scheduler`.
//!
//! cargo build --release --manifest-path examples/rust_scheduler/Cargo.toml
//! pytest conformance --engine=exec:examples/rust_scheduler/target/release/rust-scheduler

mod json;
mod scheduler;

use json::{object, Json};
use scheduler::{Config, Output, Request, Row, Scheduler, Step, Token};

const FEATURES: [&str; 4] = ["abort", "stop_token", "chunked_prefill", "oversize"];

fn main() {
    while let Some(message) = receive() {
        match message["call"].text() {
            "hello" => send(object! {
                "reply": "hello",
                "protocol": 1_u32,
                "profile": object! { "features": Json::array(FEATURES) },
            }),
            "start" => play(Scheduler::new(config(&message["config"]))),
            call => send(unknown(call)),
        }
    }
}

/// Serve one scenario, from `start` to `close`.
fn play(mut scheduler: Scheduler) {
    send(object! { "reply": "start" });
    while let Some(message) = receive() {
        let call = message["call"].text();
        let done = object! { "reply": call };
        send(match call {
            "submit" => {
                scheduler.submit(request(&message["request"]));
                done
            }
            "abort" => {
                scheduler.abort(message["request_id"].text());
                done
            }
            "step" => step_reply(scheduler.step(run_model)),
            "close" => return send(done),
            _ => unknown(call),
        });
    }
}

fn unknown(call: &str) -> Json {
    object! { "reply": call, "error": "this call is not known" }
}

/// Where an engine calls its GPU, this one calls the suite.
fn run_model(rows: &[Row]) -> Vec<Token> {
    send(object! { "call": "run", "rows": Json::array(rows.iter().map(row)) });
    let reply = receive().expect("the suite replies to every call");
    let results = reply["results"].items().iter();
    results
        .map(|each| token(&each["tokens"].items()[0]))
        .collect()
}

fn receive() -> Option<Json> {
    let line = std::io::stdin().lines().next()?.expect("stdin is text");
    Some(Json::parse(&line))
}

/// Rust flushes stdout at each newline. C and C++ do not, when it is a pipe.
fn send(message: Json) {
    println!("{message}");
}

fn config(json: &Json) -> Config {
    Config {
        max_batch_tokens: json["max_batch_tokens"].count(),
        max_batch_requests: json["max_batch_requests"].count(),
        block_size: json["block_size"].count(),
        num_blocks: json["num_blocks"].count(),
        max_model_len: json["max_model_len"].count(),
        chunked_prefill: json["chunked_prefill"] == Json::Bool(true),
    }
}

fn request(json: &Json) -> Request {
    Request {
        id: json["id"].text().to_owned(),
        prompt: json["prompt"].items().iter().map(token).collect(),
        max_tokens: json["max_tokens"].count(),
        stop_token: (json["stop_token"] != Json::Null).then(|| token(&json["stop_token"])),
    }
}

fn token(json: &Json) -> Token {
    json.count() as Token
}

fn row(row: &Row) -> Json {
    object! {
        "request_id": row.request_id.as_str(),
        "start": row.start,
        "tokens": Json::array(row.tokens.iter().copied()),
        "blocks": Json::array(row.blocks.iter().copied()),
    }
}

fn output(output: &Output) -> Json {
    object! {
        "request_id": output.request_id.as_str(),
        "tokens": Json::array(output.token),
        "finish": output.finish.map_or(Json::Null, Json::from),
    }
}

fn step_reply(step: Step) -> Json {
    let excluded = step.excluded.into_iter().map(|(id, why)| (id, why.into()));
    object! {
        "reply": "step",
        "outputs": Json::array(step.outputs.iter().map(output)),
        "free_blocks": Json::array([step.free_blocks]),
        "excluded": Json::Object(excluded.collect()),
    }
}
