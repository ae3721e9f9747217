//! The part of CEL that selects links. An expression is evaluated as it is read, so there is no tree.
//!
//! Every operand is evaluated, and no field changes its type. So one run on any link finds every error.

use std::str::FromStr;

use regex_lite::RegexBuilder;

use crate::Glob;

const LONGEST: usize = 4096;
const DEEPEST: usize = 32;
const LARGEST_REGEX: usize = 1 << 16;
const FIELDS: &str = "hardware_addr, permanent_addr, driver, bus_path, pciid, vendor_id, product_id, kind, type, index, mtu and link_state";

/// What a selector can ask about a link. Text is in lower case, and empty if unknown.
#[derive(Clone, Debug, Default)]
pub struct LinkFacts {
    pub hardware_addr: String,
    pub permanent_addr: String,
    pub driver: String,
    pub bus_path: String,
    /// As `vendor:device`.
    pub pci_id: String,
    pub kind: String,
    pub physical: bool,
    pub index: u32,
    pub mtu: u32,
    pub carrier: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkExpression(String);

impl LinkExpression {
    pub fn matches(&self, link: &LinkFacts) -> bool {
        evaluate(&self.0, link).unwrap_or(false)
    }
}

impl FromStr for LinkExpression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > LONGEST {
            return Err(format!("the expression is longer than {LONGEST} bytes"));
        }
        evaluate(text, &LinkFacts::default()).map(|_| Self(text.to_owned()))
    }
}

#[derive(PartialEq, PartialOrd)]
enum Value {
    Flag(bool),
    Number(u64),
    Text(String),
    /// A hardware address, which `mac()` turns into text.
    Bytes(String),
    List(Vec<Value>),
}

impl Value {
    fn flag(self) -> Result<bool, String> {
        if let Self::Flag(flag) = self { Ok(flag) } else { Err("expected something that is true or false".into()) }
    }

    fn comparable(&self, other: &Self) -> Result<(), String> {
        match (self, other) {
            _ if std::mem::discriminant(self) == std::mem::discriminant(other) => Ok(()),
            (Self::Bytes(_), _) | (_, Self::Bytes(_)) => Err("put a hardware address in mac(...) to compare it".into()),
            _ => Err("the two sides have different types".into()),
        }
    }
}

fn evaluate(text: &str, link: &LinkFacts) -> Result<bool, String> {
    let mut reader = Reader { rest: text, link, depth: 0 };
    let value = reader.either().and_then(|value| match reader.rest.trim() {
        "" => value.flag(),
        _ => Err("expected one of && || == != < <= > >= in, or the end".into()),
    });
    value.map_err(|error| {
        format!("{error}, at character {}", text[..text.len() - reader.rest.len()].chars().count() + 1)
    })
}

struct Reader<'a> {
    rest: &'a str,
    link: &'a LinkFacts,
    depth: usize,
}

impl<'a> Reader<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        self.eat(token).then_some(()).ok_or_else(|| format!("expected `{token}`"))
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let word;
        (word, self.rest) =
            text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()));
        word
    }

    fn either(&mut self) -> Result<Value, String> {
        self.depth += 1;
        if self.depth > DEEPEST {
            return Err("the expression is nested too deeply".into());
        }
        let mut value = self.both()?;
        while self.eat("||") {
            value = Value::Flag(value.flag()? | self.both()?.flag()?);
        }
        self.depth -= 1;
        Ok(value)
    }

    fn both(&mut self) -> Result<Value, String> {
        let mut value = self.comparison()?;
        while self.eat("&&") {
            value = Value::Flag(value.flag()? & self.comparison()?.flag()?);
        }
        Ok(value)
    }

    fn comparison(&mut self) -> Result<Value, String> {
        let left = self.operand()?;
        let Some(operator) = ["==", "!=", "<=", ">=", "<", ">", "in"].into_iter().find(|token| self.eat(token)) else {
            return Ok(left);
        };
        let right = self.operand()?;
        if operator == "in" {
            let Value::List(items) = right else { return Err("expected a list after `in`".into()) };
            items.iter().try_for_each(|item| left.comparable(item))?;
            return Ok(Value::Flag(items.contains(&left)));
        }
        left.comparable(&right)?;
        Ok(Value::Flag(match operator {
            "==" => left == right,
            "!=" => left != right,
            "<=" => left <= right,
            ">=" => left >= right,
            "<" => left < right,
            _ => left > right,
        }))
    }

    fn operand(&mut self) -> Result<Value, String> {
        let negations = std::iter::from_fn(|| self.eat("!").then_some(())).count();
        let mut value = self.atom()?;
        while self.eat(".") {
            let name = self.word();
            value = self.call(name, vec![value])?;
        }
        if negations == 0 { Ok(value) } else { Ok(Value::Flag(value.flag()? == (negations % 2 == 0))) }
    }

    fn atom(&mut self) -> Result<Value, String> {
        if self.eat("(") {
            return self.either().and_then(|value| self.expect(")").map(|()| value));
        }
        if self.eat("[") {
            return self.items("]").map(Value::List);
        }
        for (opening, quote, raw) in [("\"", '"', false), ("'", '\'', false), ("r\"", '"', true), ("r'", '\'', true)] {
            if self.eat(opening) {
                return self.text(quote, raw);
            }
        }
        match self.word() {
            "" => Err("expected a value".into()),
            "true" => Ok(Value::Flag(true)),
            "false" => Ok(Value::Flag(false)),
            "link" => self.expect(".").and_then(|()| self.field()),
            word => word.trim_end_matches('u').parse().map(Value::Number).or_else(|_| self.call(word, Vec::new())),
        }
    }

    fn text(&mut self, quote: char, raw: bool) -> Result<Value, String> {
        let (mut text, mut letters) = (String::new(), self.rest.chars());
        loop {
            match letters.next().ok_or("the string has no closing quote")? {
                letter if letter == quote => break,
                '\\' if !raw => text.push(
                    letters
                        .next()
                        .filter(|c| "\\\"'".contains(*c))
                        .ok_or("only a quote or a backslash can be escaped")?,
                ),
                letter => text.push(letter),
            }
        }
        self.rest = letters.as_str();
        Ok(Value::Text(text))
    }

    fn items(&mut self, closing: &str) -> Result<Vec<Value>, String> {
        let mut items = Vec::new();
        while !self.eat(closing) {
            items.push(self.either()?);
            if !self.eat(",") {
                return self.expect(closing).map(|()| items);
            }
        }
        Ok(items)
    }

    /// With the spellings of Talos's `LinkStatus`.
    fn field(&mut self) -> Result<Value, String> {
        let link = self.link;
        let pci = link.pci_id.split_once(':');
        let id = |id: Option<&str>| Value::Text(id.map(|id| format!("0x{id}")).unwrap_or_default());
        Ok(match self.word() {
            "hardware_addr" => Value::Bytes(link.hardware_addr.clone()),
            "permanent_addr" => Value::Bytes(link.permanent_addr.clone()),
            "driver" => Value::Text(link.driver.clone()),
            "bus_path" => Value::Text(link.bus_path.clone()),
            "pciid" => Value::Text(link.pci_id.to_uppercase()),
            "vendor_id" => id(pci.map(|ids| ids.0)),
            "product_id" => id(pci.map(|ids| ids.1)),
            "kind" => Value::Text(link.kind.clone()),
            // Only Ethernet links get aliases, and this is their number.
            "type" => Value::Number(1),
            "index" => Value::Number(link.index.into()),
            "mtu" => Value::Number(link.mtu.into()),
            "link_state" => Value::Flag(link.carrier),
            other => return Err(format!("`link.{other}` is not supported; the fields are {FIELDS}")),
        })
    }

    fn call(&mut self, name: &str, mut arguments: Vec<Value>) -> Result<Value, String> {
        use Value::{Bytes, Flag, Text};
        if !["mac", "glob", "startsWith", "endsWith", "contains", "matches"].contains(&name) {
            return Err(format!(
                "`{name}` is not supported; there are link, mac, glob, startsWith, endsWith, contains and matches"
            ));
        }
        self.expect("(")?;
        arguments.extend(self.items(")")?);
        Ok(match (name, &arguments[..]) {
            ("mac", [Bytes(address)]) => Text(address.clone()),
            ("mac", _) => return Err("mac takes link.hardware_addr or link.permanent_addr".into()),
            ("glob", [Text(pattern), Text(text)]) => Flag(Glob(pattern.clone()).matches(text)),
            ("startsWith", [Text(text), Text(part)]) => Flag(text.starts_with(part)),
            ("endsWith", [Text(text), Text(part)]) => Flag(text.ends_with(part)),
            ("contains", [Text(text), Text(part)]) => Flag(text.contains(part)),
            ("matches", [Text(text), Text(pattern)]) => {
                let pattern = RegexBuilder::new(pattern).size_limit(LARGEST_REGEX).build();
                Flag(pattern.map_err(|error| format!("the pattern is not valid: {error}"))?.is_match(text))
            }
            _ => return Err(format!("{name} works on two strings; put a hardware address in mac(...)")),
        })
    }
}
