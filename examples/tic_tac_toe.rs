//! Learns tic-tac-toe from random games, until no opponent can beat it.
//!
//! ```text
//! cargo run --release --example tic_tac_toe
//! ```

use tensorweld::{Device, Result, model};

/// From the side of the player to move: 1 for its own marks, -1 for the other's.
type Board = [i8; 9];

const BATCH: usize = 64;
const STEPS_PER_ROUND: usize = 500;
const MOST_ROUNDS: usize = 40;

#[model]
mod player {
    use tensorweld::nn::{Activation, Layer, Linear};
    use tensorweld::optim::{AdamW, Schedule};
    use tensorweld::prelude::*;

    pub const LINES: [[usize; 3]; 8] =
        [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]];
    const B: Dim = Dim::up_to(256);

    type Net = Vec<Box<dyn Layer>>;

    #[init]
    fn init() -> (Net, AdamW) {
        let net: Net = vec![
            Box::new(Linear::new(27, 96)),
            Box::new(Activation::Relu),
            Box::new(Linear::new(96, 48)),
            Box::new(Activation::Relu),
            Box::new(Linear::new(48, 1)),
        ];
        let optimizer = AdamW::new(net.params());
        (net, optimizer)
    }

    /// How good each board is for the player to move, from -1 to 1.
    fn value(net: &Net, boards: Tensor) -> Tensor {
        net.forward((boards + 1).one_hot(3).flatten(-2, -1).to_dtype(DType::F32)).squeeze(-1)
    }

    /// How good each move is: known if it ends the game, and otherwise by the other side's value.
    fn moves(net: &Net, boards: Tensor) -> Tensor {
        let after = Tensor::eye(9).gt(0).where_cond(1, boards.unsqueeze(1));
        let cell = |at: usize| after.select(2, at).eq(1);
        let wins =
            LINES.map(|[a, b, c]| cell(a) & cell(b) & cell(c)).into_iter().reduce(|a, b| a | b);
        let open = after.eq(0).any(2).where_cond(value(net, -after).clamp(-1, 1) * -0.9, 0.0);
        wins.unwrap().where_cond(1.0, open).masked_fill(boards.ne(0), f64::NEG_INFINITY)
    }

    #[train]
    fn learn(net: &Net, optimizer: &AdamW, boards: Tensor![i8; B, 9]) -> Tensor {
        let loss = value(net, boards).mse_loss(moves(net, boards).amax(1).detach());
        optimizer
            .step(loss.backward(), Schedule::linear(1e-2, 1e-3, 3000).at(optimizer.steps.get()));
        loss
    }

    #[forward]
    fn choose(net: &Net, boards: Tensor![i8; B, 9]) -> Tensor {
        moves(net, boards).argmax(1)
    }
}

/// The board after a move, from the other player's side.
fn after(mut board: Board, cell: usize) -> Board {
    board[cell] = 1;
    board.map(|mark| -mark)
}

fn is_lost(board: Board) -> bool {
    player::LINES.iter().any(|line| line.iter().all(|&cell| board[cell] == -1))
}

/// The free cells, or none if the game is over.
fn moves(board: Board) -> Vec<usize> {
    (0..9).filter(|&cell| board[cell] == 0 && !is_lost(board)).collect()
}

fn random_positions(rng: &mut fastrand::Rng) -> Vec<i8> {
    let mut positions = Vec::new();
    while positions.len() < BATCH {
        let mut board = [0; 9];
        while let Some(cell) = rng.choice(moves(board)) {
            positions.push(board);
            board = after(board, cell);
        }
    }
    positions[..BATCH].concat()
}

/// In how many of all the games that an opponent could play from here the model, to move, loses.
fn losses(model: &mut player::Model, board: Board) -> Result<usize> {
    if moves(board).is_empty() {
        return Ok(is_lost(board).into());
    }
    let theirs = after(board, model.choose(board)?.item()? as usize);
    moves(theirs).into_iter().map(|cell| losses(model, after(theirs, cell))).sum()
}

/// Whether the model became unbeatable.
fn train(device: &Device) -> Result<bool> {
    let (mut model, mut rng) = (player::Model::new(device)?, fastrand::Rng::with_seed(0));
    for round in 1..=MOST_ROUNDS {
        for _ in 1..STEPS_PER_ROUND {
            model.learn(random_positions(&mut rng))?;
        }
        let loss = model.learn(random_positions(&mut rng))?.item()?;
        let starts = (0..9).map(|cell| after([0; 9], cell)).chain([[0; 9]]);
        let lost: usize = starts.map(|board| losses(&mut model, board)).sum::<Result<_>>()?;
        println!("step {}: loss {loss:.4}, {lost} ways to beat it", round * STEPS_PER_ROUND);
        if lost == 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

fn main() -> Result<()> {
    let is_unbeatable = train(&Device::auto()?)?;
    println!("{}", if is_unbeatable { "it never loses" } else { "it can still lose" });
    Ok(())
}

#[test]
fn it_never_loses() {
    assert!(train(&Device::cpu()).unwrap());
}
