//! Just enough JSON to need no crate. In a real engine, use serde_json.
//!
//! The suite writes only valid JSON, so anything unexpected is a panic.

use std::fmt::{self, Display, Write};
use std::ops::Index;

#[derive(Debug, PartialEq)]
pub enum Json {
    Null,
    Bool(bool),
    Number(f64),
    Text(String),
    Array(Vec<Json>),
    Object(Vec<(String, Json)>),
}

macro_rules! object {
    ($($key:literal: $value:expr),* $(,)?) => {
        Json::Object(vec![$(($key.to_owned(), Json::from($value))),*])
    };
}
pub(crate) use object;

impl Json {
    pub fn parse(text: &str) -> Json {
        Parser { rest: text }.value()
    }

    pub fn array(items: impl IntoIterator<Item = impl Into<Json>>) -> Json {
        Json::Array(items.into_iter().map(Into::into).collect())
    }

    pub fn count(&self) -> usize {
        match self {
            Json::Number(number) => *number as usize,
            _ => panic!("{self} is no number"),
        }
    }

    pub fn text(&self) -> &str {
        match self {
            Json::Text(text) => text,
            _ => panic!("{self} is no string"),
        }
    }

    pub fn items(&self) -> &[Json] {
        match self {
            Json::Array(items) => items,
            _ => panic!("{self} is no array"),
        }
    }
}

impl Index<&str> for Json {
    type Output = Json;

    fn index(&self, key: &str) -> &Json {
        let Json::Object(fields) = self else {
            panic!("{self} is no object")
        };
        let field = fields.iter().find(|(name, _)| name == key);
        field.map_or(&Json::Null, |(_, value)| value)
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Json {
        Json::Text(text.to_owned())
    }
}

impl From<u32> for Json {
    fn from(number: u32) -> Json {
        Json::Number(number.into())
    }
}

impl From<usize> for Json {
    fn from(number: usize) -> Json {
        Json::Number(number as f64)
    }
}

impl Display for Json {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let comma = |index| if index == 0 { "" } else { "," };
        match self {
            Json::Null => out.write_str("null"),
            Json::Bool(value) => write!(out, "{value}"),
            Json::Number(number) => write!(out, "{number}"),
            Json::Text(text) => write_text(out, text),
            Json::Array(items) => {
                out.write_char('[')?;
                for (index, item) in items.iter().enumerate() {
                    write!(out, "{}{item}", comma(index))?;
                }
                out.write_char(']')
            }
            Json::Object(fields) => {
                out.write_char('{')?;
                for (index, (key, value)) in fields.iter().enumerate() {
                    out.write_str(comma(index))?;
                    write_text(out, key)?;
                    write!(out, ":{value}")?;
                }
                out.write_char('}')
            }
        }
    }
}

fn write_text(out: &mut fmt::Formatter, text: &str) -> fmt::Result {
    out.write_char('"')?;
    for letter in text.chars() {
        match letter {
            '"' | '\\' | '\0'..='\x1f' => write!(out, "\\u{:04x}", letter as u32)?,
            _ => out.write_char(letter)?,
        }
    }
    out.write_char('"')
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn value(&mut self) -> Json {
        if self.eat("{") {
            Json::Object(self.list("}", Self::field))
        } else if self.eat("[") {
            Json::Array(self.list("]", Self::value))
        } else if self.rest.starts_with('"') {
            Json::Text(self.text())
        } else {
            let end = self.rest.find([',', ']', '}']).unwrap_or(self.rest.len());
            match self.take(end).trim() {
                "null" => Json::Null,
                "true" => Json::Bool(true),
                "false" => Json::Bool(false),
                number => Json::Number(number.parse().expect("a number")),
            }
        }
    }

    fn list<T>(&mut self, close: &str, item: fn(&mut Self) -> T) -> Vec<T> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self));
            self.eat(",");
        }
        items
    }

    fn field(&mut self) -> (String, Json) {
        let key = self.text();
        self.eat(":");
        (key, self.value())
    }

    /// The suite writes ASCII. Anything else comes as escapes of UTF-16 units.
    fn text(&mut self) -> String {
        self.eat("\"");
        let mut units = Vec::new();
        loop {
            match self.take(1) {
                "\"" => return String::from_utf16_lossy(&units),
                "\\" => units.push(self.escape()),
                letter => units.extend(letter.encode_utf16()),
            }
        }
    }

    fn escape(&mut self) -> u16 {
        match self.take(1) {
            "u" => u16::from_str_radix(self.take(4), 16).expect("four hex digits"),
            "b" => 0x08,
            "t" => 0x09,
            "n" => 0x0a,
            "f" => 0x0c,
            "r" => 0x0d,
            itself => itself.as_bytes()[0].into(),
        }
    }

    /// Skip spaces, and then `mark` if it comes next.
    fn eat(&mut self, mark: &str) -> bool {
        let rest = self.rest.trim_start();
        self.rest = rest.strip_prefix(mark).unwrap_or(rest);
        self.rest.len() < rest.len()
    }

    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }
}
