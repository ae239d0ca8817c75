//! First come, first served, over a paged cache. The youngest request is preempted first.
//!
//! This file knows nothing of JSON or of stepcheck. It is the part that you already have.

pub type Token = u32;

pub struct Config {
    pub max_batch_tokens: usize,
    pub max_batch_requests: usize,
    pub block_size: usize,
    pub num_blocks: usize,
    pub max_model_len: usize,
    pub chunked_prefill: bool,
}

pub struct Request {
    pub id: String,
    pub prompt: Vec<Token>,
    pub max_tokens: usize,
    pub stop_token: Option<Token>,
}

/// One request's part of a forward pass.
pub struct Row {
    pub request_id: String,
    pub start: usize,
    pub tokens: Vec<Token>,
    pub blocks: Vec<usize>,
}

pub struct Output {
    pub request_id: String,
    pub token: Option<Token>,
    pub finish: Option<&'static str>,
}

pub struct Step {
    pub outputs: Vec<Output>,
    pub free_blocks: usize,
    /// Each request that did not run, and why.
    pub excluded: Vec<(String, &'static str)>,
}

/// A request in the engine. Its blocks hold the KV of its first `computed` tokens.
struct Sequence {
    request: Request,
    tokens: Vec<Token>,
    computed: usize,
    blocks: Vec<usize>,
}

pub struct Scheduler {
    config: Config,
    /// Oldest first.
    sequences: Vec<Sequence>,
    free: Vec<usize>,
    outputs: Vec<Output>,
}

impl Config {
    fn largest_request(&self) -> usize {
        let largest = self.max_model_len.min(self.num_blocks * self.block_size);
        if self.chunked_prefill {
            largest
        } else {
            largest.min(self.max_batch_tokens)
        }
    }
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        Self {
            free: (0..config.num_blocks).collect(),
            config,
            sequences: Vec::new(),
            outputs: Vec::new(),
        }
    }

    pub fn submit(&mut self, request: Request) {
        if request.prompt.len() + request.max_tokens > self.config.largest_request() {
            self.outputs.push(Output {
                request_id: request.id,
                token: None,
                finish: Some("rejected"),
            });
        } else {
            self.sequences.push(Sequence {
                tokens: request.prompt.clone(),
                request,
                computed: 0,
                blocks: Vec::new(),
            });
        }
    }

    pub fn abort(&mut self, id: &str) {
        if let Some(index) = self.sequences.iter().position(|each| each.request.id == id) {
            self.remove(index);
        }
    }

    /// One turn of the loop. `model` is the forward pass, and samples a token for each row.
    pub fn step(&mut self, model: impl FnOnce(&[Row]) -> Vec<Token>) -> Step {
        let (rows, excluded) = self.schedule();
        if !rows.is_empty() {
            // The rows are those of the oldest sequences. From the back, removing one moves no other.
            for (index, token) in model(&rows).into_iter().enumerate().rev() {
                self.advance(index, rows[index].tokens.len(), token);
            }
        }
        Step {
            outputs: std::mem::take(&mut self.outputs),
            free_blocks: self.free.len(),
            excluded,
        }
    }

    /// Fill a batch in order of arrival. The first request that is left out holds up the rest.
    fn schedule(&mut self) -> (Vec<Row>, Vec<(String, &'static str)>) {
        let (mut rows, mut excluded) = (Vec::new(), Vec::new());
        let mut budget = self.config.max_batch_tokens;
        for index in 0..self.sequences.len() {
            let planned = if excluded.is_empty() {
                self.plan(index, budget)
            } else {
                Err("queued")
            };
            match planned {
                Ok(row) => {
                    budget -= row.tokens.len();
                    rows.push(row);
                }
                Err(reason) => excluded.push((self.sequences[index].request.id.clone(), reason)),
            }
        }
        (rows, excluded)
    }

    /// The next row of a sequence, or the limit that keeps it out of this batch.
    fn plan(&mut self, index: usize, budget: usize) -> Result<Row, &'static str> {
        let start = self.sequences[index].computed;
        let mut end = self.sequences[index].tokens.len();
        if self.config.chunked_prefill {
            end = end.min(start + budget);
        }
        if index == self.config.max_batch_requests {
            return Err("request-limit");
        }
        if !(1..=budget).contains(&(end - start)) {
            return Err("token-budget");
        }
        self.reserve(index, end)?;
        let sequence = &self.sequences[index];
        Ok(Row {
            request_id: sequence.request.id.clone(),
            start,
            tokens: sequence.tokens[start..end].to_vec(),
            blocks: sequence.blocks.clone(),
        })
    }

    /// Grow a block table to `length` positions, preempting younger requests if need be.
    fn reserve(&mut self, index: usize, length: usize) -> Result<(), &'static str> {
        let needed = length.div_ceil(self.config.block_size) - self.sequences[index].blocks.len();
        let mut youngest_first = (index + 1..self.sequences.len()).rev();
        while self.free.len() < needed {
            self.release(youngest_first.next().ok_or("cache-capacity")?);
        }
        let taken = self.free.split_off(self.free.len() - needed);
        self.sequences[index].blocks.extend(taken);
        Ok(())
    }

    /// Take back the blocks. The tokens stay, so that a preempted request can recompute.
    fn release(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        self.free.append(&mut sequence.blocks);
        sequence.computed = 0;
    }

    fn remove(&mut self, index: usize) {
        self.release(index);
        self.sequences.remove(index);
    }

    /// Apply the model's answer to a row of `length` tokens.
    fn advance(&mut self, index: usize, length: usize, token: Token) {
        let sequence = &mut self.sequences[index];
        sequence.computed += length;
        if sequence.computed < sequence.tokens.len() {
            return; // A partial prefill: the next token is known already.
        }
        sequence.tokens.push(token);
        let request = &sequence.request;
        let finish = if request.stop_token == Some(token) {
            Some("stop")
        } else if sequence.tokens.len() == request.prompt.len() + request.max_tokens {
            Some("length")
        } else {
            None
        };
        self.outputs.push(Output {
            request_id: request.id.clone(),
            token: Some(token),
            finish,
        });
        if finish.is_some() {
            self.remove(index);
        }
    }
}
